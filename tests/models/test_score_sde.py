"""The published method: its settings, its encoding, its network and its ablation."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from scoehr import Config, ScoehrError, Synthesizer
from scoehr.config.privacy import PrivacyConfig
from scoehr.io.dataframes import convert_arrow_to_frame
from scoehr.models.baselines.flat_encoding import RowVectorizer
from scoehr.models.layers.conv_unet import ConvUNet
from scoehr.preprocessing.dataset import TrainingSet
from scoehr.preprocessing.feature_spec import build_feature_spec
from scoehr.preprocessing.prepare import load_and_prepare_table
from scoehr.training.baseline_plans import compute_paper_learning_rate_factor
from scoehr.training.batch_source import InMemoryBatchSource

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


def encode_frame(frame):
    """Return the paper's vectors of `frame`, and a function that decodes vectors to a data frame."""
    training_set = TrainingSet.from_table(*load_and_prepare_table(frame, None, Config()), PrivacyConfig(), 0)
    vectorizer = RowVectorizer(build_feature_spec(training_set.codec))
    batch = (
        InMemoryBatchSource.from_arrays(training_set.train_arrays, torch.device("cpu"))
        .add_derived_features(vectorizer.compute_continuous_features)
        .tensors
    )

    def decode_vectors(vectors):
        tokens, gaussianized_values = (tensor.numpy() for tensor in vectorizer.decode_vectors(vectors))
        return convert_arrow_to_frame(
            training_set.codec.decode_table(
                tokens, gaussianized_values, range(len(vectors)), len(vectors), np.random.default_rng(0)
            )
        )

    return vectorizer(batch), decode_vectors


def build_column(values, row_count=1400):
    return np.random.default_rng(len(values)).permutation(np.resize(np.array(values), row_count))


def test_config_overrides_individual_preset_fields():
    config = Config.from_source({"preset": "paper-ed", "score": {"width": 16}}, sampler={"steps": 50})
    assert (config.score.width, config.score.blocks, config.autoencoder.embedding_size) == (16, 3, 144)
    assert (config.sampler.method, config.sampler.steps) == ("euler-maruyama", 50)
    assert Config.from_source(config, preset="default") == Config.from_source(
        score={"width": 16}, sampler={"steps": 50}
    )
    with pytest.raises(ScoehrError, match=r"no preset 'medGAN'.*medgan"):
        Config.from_source(preset="medGAN")


@pytest.mark.parametrize(("preset", "expected_millions"), [("paper", 24.5), ("paper-ed", 32.1)])
def test_full_unet_has_published_parameter_count(preset, expected_millions):
    score = Config.from_source(preset=preset).score
    with torch.device("meta"):
        unet = ConvUNet(144, score.width, score.depth, score.blocks, score.time_embedding)
    assert (unet.side_length, round(sum(weight.numel() for weight in unet.parameters()) / 1e6, 1)) == (
        12,
        expected_millions,
    )


def test_ed_table_is_padded_to_784():
    assert ConvUNet(625, 4, 3, 1, 8).side_length ** 2 == 784


def test_learning_rate_follows_equation_18():
    assert [compute_paper_learning_rate_factor((epoch + 0.5) / 200) for epoch in (0, 20, 115, 199)] == pytest.approx(
        [1, 1, 0.5, 11 / 190]
    )


def test_vector_encoding_round_trips_every_column_type():
    frame = pd.DataFrame(
        {
            "flag": build_column([0, 0, 1]),
            "ward": build_column(["a", "b", "c", "a"]),
            "day": build_column(DAYS),
            "visits": build_column([*range(10), 11.5, np.nan]),
            "pulse": build_column([*range(50, 130), *[np.nan] * 9]),
        }
    )
    vectors, decode_vectors = encode_frame(frame)
    assert vectors.shape[1] == 1 + 3 + 2 + 2 + 2
    decoded_frame = decode_vectors(vectors + 0.004)
    assert decoded_frame.merge(frame.drop_duplicates(), how="left", indicator=True)["_merge"].eq("both").all()
    assert decoded_frame.nunique(dropna=False).equals(frame.nunique(dropna=False))


@pytest.mark.parametrize("values", [[*range(10), 11.5], [*range(50, 90), 130]])
def test_numbers_are_scaled_and_median_imputed(values):
    vectors, decode_vectors = encode_frame(pd.DataFrame({"lab": build_column([*values, np.nan])}))
    lab = decode_vectors(vectors)["lab"]
    assert vectors[:, 0].tolist() == lab.isna().tolist()
    assert vectors[:, 1].numpy() == pytest.approx(
        (lab.fillna(np.median(values)) - values[0]) / np.ptp(values), abs=0.004
    )


def test_weekday_encoding_is_cyclic():
    vectors, decode_vectors = encode_frame(pd.DataFrame({"day": build_column(DAYS)}))
    vectors_by_day = dict(zip(decode_vectors(vectors)["day"], vectors, strict=True))
    assert float((vectors_by_day["Sunday"] - vectors_by_day["Monday"]).norm()) == pytest.approx(
        float((vectors_by_day["Tuesday"] - vectors_by_day["Monday"]).norm())
    )


def test_flags_round_at_one_half():
    _, decode_vectors = encode_frame(pd.DataFrame({"flag": build_column([0, 0, 1])}))
    assert decode_vectors(torch.tensor([[-1], [0.49], [0.5], [2]]))["flag"].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("preset", ["paper", "paper-no-autoencoder"])
def test_small_model_learns_correlations_and_reloads(preset, tmp_path):
    rng = np.random.default_rng(0)
    is_sick = rng.random(600) < 0.4
    frame = pd.DataFrame({name: (is_sick ^ (rng.random(600) < 0.04)).astype(int) for name in "abc"})
    synthesizer = Synthesizer(
        preset=preset,
        autoencoder={"steps": 150, "embedding_size": 4, "learning_rate": 0.03},
        score={
            "steps": 120,
            "batch_size": 128,
            "width": 8,
            "depth": 1,
            "blocks": 1,
            "time_embedding": 16,
            "learning_rate": 0.01,
        },
        sampler={"steps": 30},
        quiet=True,
    ).fit(frame)
    synthesizer.save(tmp_path / "model")
    sample = Synthesizer.load(tmp_path / "model", quiet=True).sample(400, seed=0)
    assert sample.equals(synthesizer.sample(400, seed=0))
    assert sample.corr().min(axis=None) > 0.3
    assert sample.mean().tolist() == pytest.approx(frame.mean().tolist(), abs=0.15)
    saved_config = json.loads((tmp_path / "model" / "model.json").read_text())["config"]
    assert (saved_config["sampler"]["method"], saved_config["score"]["epochs"]) == ("euler-maruyama", 200)
