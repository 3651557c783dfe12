"""Fingerprints of the code that a step reaches. docs/keys.md says what counts and what cannot be seen.

Following names from the step's function:

syntax      one statement: its canonical form, and the names it uses
modules     source files: where they are, whose they are, and what they define
graph       the pieces of code, and the walk that turns them into a fingerprint
static      pieces read from source alone, for modules imported inside a function
live        pieces that are objects in this process: functions, classes and variables
members     what counts of a class
values      constants, by value

Counting whole what names and values do not account for:

state       an object's state, by one general protocol
accounting  when an object's state counts, and when the statements that made it are enough
touches     how a piece of source treats the names outside itself
effects     what a top-level statement may change
lookups     look-ups by a computed name
validation  when a `__post_init__` that assigns nothing counts all the same
surroundings  the seeds, data files, docstrings and annotations that code uses as it runs
completion  adds to a fingerprint the set-up and the look-ups that a step depends on

Outside the key:

loaded      the modules that an attempt really had loaded, as a backstop
marin_code  Marin's own functions, which are watched but not hashed
check       whether the code about to run is the code that was planned
"""
