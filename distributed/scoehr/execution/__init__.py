"""Where work runs: in this process or on Ray. `factory.create_executor` makes that choice."""
