import numpy as np
import pandas as pd
import torch

from scoehr import Synthesizer
from tiny import TINY


def test_codes_share_components_by_prefix_length():
    codes = [f"{letter}{group}.{detail}" for letter in "EI" for group in (10, 25) for detail in range(3)]
    frame = pd.DataFrame(np.random.default_rng(0).choice(codes, (600, 3)), columns=["dx1", "dx2", "dx3"])
    artifact = Synthesizer(TINY, quiet=True).fit(frame).artifact
    codec = artifact.metadata.codec
    decoder = artifact.load_model().autoencoder.decoder
    components = decoder.shared_basis(torch.eye(decoder.shared_basis.component_count), slice(None))

    def get_components(column_name, code):
        column = codec.token_columns.index(column_name)
        token = codec.column_encoders[column_name].labels.index(code)
        return components[decoder.token_index.get_indices_by_column()[column][token]]

    shared_counts = [
        get_components("dx1", "E10.0") @ get_components("dx3", code) for code in ("E10.0", "E10.1", "E25.0", "I10.0")
    ]
    assert shared_counts == [3, 2, 1, 0]
