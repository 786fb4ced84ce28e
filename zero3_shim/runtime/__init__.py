"""Decides when DeepSpeed gathers and reduces, in place of its per-module hooks. See docs/internals.md.

Vocabulary
    weight      a partitioned parameter, with what this rank knows about it
    group       neighbouring weights that are fetched together
    cached      this rank holds the weight's whole value
    shown       the weight is in use, and is an ordinary Parameter; otherwise it is a Placeholder
    call        one use of weights by a module or an operation, in forward and again in backward
    pass        an outermost forward, a `generate()`, or a backward; the ranks meet at its end
    round       every rank says what it needs next, and all do one thing that one of them asked for
"""
