"""Sample rows under conditions by importance sampling, exponential tilting and rejection sampling."""
