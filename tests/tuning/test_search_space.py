"""Search spaces, and the settings that are proposed from them."""

from pathlib import Path

import pytest

from scoehr.common.errors import ScoehrError
from scoehr.config.root import Config
from scoehr.tuning.proposals import TrialProposer
from scoehr.tuning.search_space import BUILTIN_SEARCH_SPACES, SearchSpace


@pytest.fixture
def parse_space(tmp_path):
    def parse_text(text):
        (tmp_path / "space.yaml").write_text(text)
        return SearchSpace.from_source(tmp_path / "space.yaml")

    return parse_text


@pytest.mark.parametrize("name", BUILTIN_SEARCH_SPACES)
def test_builtin_space_varies_the_architecture(name):
    space = SearchSpace.from_source(name)
    assert space == SearchSpace.from_source(Path(__file__).parents[2] / "search_spaces" / f"{name}.yaml")
    assert {"score.depth", "score.blocks", "autoencoder.embedding_size"} <= set(space.distributions)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("score.dept: [1, 2]", "score.dept is not a setting"),
        ("privacy.k: [1, 5]", "privacy.k is not a setting"),
        ("score.depth: [0, 1]", "score.depth.*greater than 0"),
        ("score.depth: {low: 3, high: 1}", "low must be below high"),
        ("score.depth: 2", "nothing to search"),
        ("score.depth: [1, 2", "not valid YAML"),
        ("", "valid dictionary"),
    ],
)
def test_invalid_space_is_rejected_with_cause(parse_space, text, cause):
    with pytest.raises(ScoehrError, match=cause):
        parse_space(text)


def test_proposals_start_with_defaults_and_are_valid_and_distinct(parse_space):
    config = Config()
    proposer = TrialProposer(config, parse_space("score.depth: {low: 1, high: 4}\nscore.width: [8, 16]"), [])
    proposals = [tuple(trial.hyperparameters.values()) for trial in iter(proposer.propose_trial, None)]
    assert proposals[0] == (config.score.depth, config.score.width)
    assert sorted(proposals[1:]) == [(1, 8), (1, 16), (2, 16)]
