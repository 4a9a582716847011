"""torchrun, with the same arguments, except that ranks get all the time that they need to save after a signal.

torchrun itself kills its ranks 30 seconds after it passes a signal on, whatever notice the scheduler gave, and by
default it dies of SIGUSR1 and leaves them running. Here the signal goes around it, straight to the ranks.
"""

import signal
import sys
from contextlib import suppress
from types import FrameType

import psutil
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


def pass_on(number: int, frame: FrameType | None) -> None:
    ranks = psutil.Process().children()
    if not ranks:
        sys.exit(128 + number)
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


def main() -> int:
    for number in PASSED_ON:
        signal.signal(number, pass_on)
    try:
        run.main(["--signals-to-handle", "SIGHUP,SIGQUIT", *sys.argv[1:]])
    except ChildFailedError as error:
        statuses = {failure.exitcode for failure in error.failures.values()}
        if explained := statuses & {2, *(128 + number for number in PASSED_ON)}:  # The rank has said why.
            return min(explained)
        raise
    return 0


if __name__ == "__main__":
    sys.exit(main())
