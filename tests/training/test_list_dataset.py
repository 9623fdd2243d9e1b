import sys

import pytest
from torch.utils.data import DataLoader

from tests.helpers import assert_same, create_samples, quick_fit, small_task


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms do not fork")
def test_list_of_separate_tensors_loads_in_workers():
    samples = [(inputs.clone(), label.clone()) for inputs, label in zip(*create_samples(400), strict=True)]

    def train(worker_count):
        loader = DataLoader(samples, 100, num_workers=worker_count)
        return quick_fit(lambda: small_task(train=loader), max_epochs=1, run_dir=False).history

    assert_same(train(1), train(0))
