"""Build the training set of every table of a database.

Plans pass upward: a child is encoded first, and its plan becomes columns of its parent. Contexts then pass downward.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from scoehr.common.errors import ScoehrError
from scoehr.config.features import FeatureSpec
from scoehr.config.privacy import PrivacyConfig
from scoehr.preprocessing.dataset import TrainingSet, validate_patient_count
from scoehr.preprocessing.feature_spec import build_feature_spec
from scoehr.preprocessing.prepared_database import PreparedDatabase
from scoehr.preprocessing.relational.child_data import ChildCodec, ChildData, append_numeric_columns
from scoehr.preprocessing.relational.parent_features import compute_row_features
from scoehr.preprocessing.relational.plan import allocate_aggregates
from scoehr.preprocessing.relational.step_table import build_step_table
from scoehr.preprocessing.relational.time_limits import LinkedRows, find_time_limits
from scoehr.schema.constraints import JointPresenceConstraint
from scoehr.schema.table_schema import Schema

_RANDOM_STREAM = 2


@dataclass(frozen=True)
class TableTrainingSet:
    """The inputs of one table's model."""

    name: str
    training_set: TrainingSet
    feature_spec: FeatureSpec
    child_codec: ChildCodec | None
    """None for the root."""
    person_count: int


class DatabaseEncoder:
    """Fits the codecs of a database.

    Args:
        database: The real tables.
        privacy: The settings of disclosure control.
        seed: The seed of the validation splits and of the imputation of unknown tokens.

    Attributes:
        unlearned_tables: The tables in which too few persons have rows, and their descendants.
    """

    def __init__(self, database: PreparedDatabase, privacy: PrivacyConfig, seed: int) -> None:
        validate_patient_count(database.person_count, privacy.k)
        self.database = database
        self.privacy = privacy
        self.root = str(database.schema.root)
        self._rng = np.random.default_rng([seed, _RANDOM_STREAM])
        self._children: dict[str, ChildData] = {}
        self._time_limits = find_time_limits(database, privacy.k)
        root_schema = database.schema.tables[self.root].to_single_table_schema()
        root_rows = np.arange(len(database.tables[self.root]))
        self._root_table, root_schema = self._add_plans(self.root, database.tables[self.root], root_schema, root_rows)
        with _name_table_in_errors(self.root):
            self._root_training_set = TrainingSet.from_table(self._root_table, root_schema, privacy, seed)
        self.unlearned_tables = [name for name in database.schema.patient_tables[1:] if name not in self._children]

    def iterate_training_sets(self) -> Iterator[TableTrainingSet]:
        """Yield each table after its parent. A child's context is computed only when it is requested."""
        codec = self._root_training_set.codec
        feature_spec = build_feature_spec(codec)
        yield TableTrainingSet(self.root, self._root_training_set, feature_spec, None, self.database.person_count)
        yield from self._iterate_children(self.root, compute_row_features(codec, self._root_table))

    def _iterate_children(self, parent: str, parent_features: np.ndarray) -> Iterator[TableTrainingSet]:
        database = self.database
        for name in filter(self._children.__contains__, database.schema.get_children(parent)):
            child = self._children.pop(name)
            child_codec = child.build_child_codec(database.tables[name], database.schema.tables[name])
            training_set, context_spec = child.build_training_set(child_codec, parent_features)
            feature_spec = build_feature_spec(child.codec).model_copy(update={"context": context_spec})
            yield TableTrainingSet(name, training_set, feature_spec, child_codec, len(np.unique(child.persons)))
            del training_set
            if database.schema.get_children(name):
                steps = child.steps
                own_features = compute_row_features(child.codec, steps.table)
                size = own_features.shape[1] + parent_features.shape[1]
                features = np.zeros((len(database.tables[name]), size), np.float16)
                features[steps.source_rows] = np.hstack([own_features, parent_features[steps.parent_indices]])
                yield from self._iterate_children(name, features)

    def _add_plans(
        self, name: str, table: pa.Table, schema: Schema, source_rows: np.ndarray
    ) -> tuple[pa.Table, Schema]:
        """Encode the children of `name`, and append their plans to `table`, which has its rows at `source_rows`."""
        for child_name in self.database.schema.get_children(name):
            self._encode_child(child_name, name)
        child_names = filter(self._children.__contains__, self.database.schema.get_children(name))
        children = {child_name: self._children[child_name] for child_name in child_names}
        # A table that others refer to keeps its times, on which theirs depend.
        referenced = {
            target for other in self.database.schema.tables.values() for target in other.foreign_keys.values()
        }
        referenced |= {limit.table for limits in self._time_limits.values() for limit in limits}
        for child_name in children.keys() - referenced:
            children[child_name].fit_alignment(children)
        builders = [child.plan_builder for child in children.values()]
        allocate_aggregates(builders, len(np.unique(self.database.get_person_indices(name))))
        rules = list(schema.rules)
        for builder in builders:
            columns = {column_name: values[source_rows] for column_name, values in builder.columns.items()}
            table, schema = append_numeric_columns(table, schema, columns)
            rules += [
                JointPresenceConstraint(columns=[column_name, *group])
                for column_name, group in builder.null_groups.items()
                if np.isnan(columns[column_name]).any()
            ]
        return table, schema.model_copy(update={"rules": rules})

    def _encode_child(self, name: str, parent: str) -> None:
        with _name_table_in_errors(name):
            steps = build_step_table(self.database, name, self._time_limits.get(name, []), self.privacy, self._rng)
        if steps is None:
            return
        table, schema = self._add_plans(name, steps.table, steps.schema, steps.source_rows)
        parent_table = self.database.tables[parent]
        bounds = (np.zeros(len(parent_table)), np.zeros(len(parent_table)))
        if axis := steps.layout.time_axis:
            bounds = axis.get_parent_bounds(*LinkedRows.from_database(self.database).read_parent_span(parent, axis))
        with _name_table_in_errors(name):
            steps = replace(steps, table=table, schema=schema)
            self._children[name] = ChildData(name, steps, bounds, self.privacy, self._rng)


@contextmanager
def _name_table_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ScoehrError as error:
        raise ScoehrError(f"Table {name!r}: {error}") from None
