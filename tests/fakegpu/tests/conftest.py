from tests.support import STAND_IN

collect_ignore_glob = [] if STAND_IN else ["test_*.py"]
