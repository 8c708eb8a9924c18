from lazaretto.web.api import *  # noqa: F403
