"""Object stores behind one small interface: S3, PostgreSQL, a directory and memory."""
