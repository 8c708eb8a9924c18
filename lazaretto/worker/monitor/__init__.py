"""The monitor process, which watches the pool from outside and records its crashes."""
