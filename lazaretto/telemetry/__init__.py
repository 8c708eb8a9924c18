"""Telling the tools that an app already has: its log, Sentry and OpenTelemetry.

Neither of the last two is imported unless the app has done so.
"""
