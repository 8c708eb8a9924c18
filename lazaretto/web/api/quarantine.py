from lazaretto.web.api import *  # noqa: F403
from lazaretto.web.api import ReleaseAll

Selection = ReleaseAll
