"""A scheduler for ZeRO-3: it decides when DeepSpeed all-gathers and reduces, in place of DeepSpeed's module hooks.

Note on vocabulary
    shard       this rank's slice of a weight; DeepSpeed says partition
    unshard     all-gather a weight's whole value onto this rank; to reshard is to free that value
    group       neighbouring weights that share one all-gather
    call        one use of weights by a module or an operation, in forward and again in backward
    pass        an outermost forward, a `generate()`, or a backward
    on demand   an unshard outside any pass, for code that reads or writes a weight
    round       every rank says what it needs next, and all do one thing that one of them asked for
    schedule    the recorded rounds of a pass, which ranks replay with no messages

docs/internals.md maps the files, and works through one step of the rank protocol.
"""
