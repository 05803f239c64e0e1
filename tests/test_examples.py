import math
import re

import pytest

from tests.support.commands import REPOSITORY, finish, free_port, start

IMPORTED = {"existing", "my_method"}
EXAMPLES = sorted({path.stem for path in (REPOSITORY / "examples").glob("*.py")} - IMPORTED)


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_trains_with_a_part_loss(name):
    output = finish(start(REPOSITORY / "examples" / f"{name}.py", MASTER_PORT=free_port()))
    assert 0 < float(re.findall(r"part loss: (\S+)", output)[-1]) < math.inf
