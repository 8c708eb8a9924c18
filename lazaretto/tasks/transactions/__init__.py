"""`transaction=`: a unit's changes and its outcome are committed together, in the user's database.

Each commit writes a receipt to a row of our table. The log gets the outcomes later, many at a time.
`catching_up.py` is the place to start reading.
"""
