"""A module that takes as long to import as a large library does."""

import time

time.sleep(1)
