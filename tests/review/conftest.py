import pytest

from partco_lightning.review.review import Review
from tests.support.reviews import Client, write_run


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path)


@pytest.fixture
def review(run):
    with Review(run) as opened:
        yield opened


@pytest.fixture
def client(review):
    return Client(review)
