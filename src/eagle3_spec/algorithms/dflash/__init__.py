"""DFlash and DSpark, the algorithms that draft a whole block of tokens in one forward pass.

The block starts with the anchor, which is the last token that the target verified. Mask tokens fill the other rows.
DSpark is DFlash with two more heads: a Markov head that corrects each row's logits, and a confidence head.
"""
