"""When this process first imported the library, to tell whether its files have changed since."""

import time

IMPORT_TIME = time.time()
