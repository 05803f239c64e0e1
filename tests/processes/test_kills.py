from tests.support.commands import finish, start


def test_two_kills_lose_nothing():
    assert finish(start("-m", "tests.processes.kills", "--kills", 2)).count("same weights") == 2
