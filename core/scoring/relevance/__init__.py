"""Scorers that give each web image of a class a relevance, from a few verified images of it.

Equation numbers are SimNoiPro's (Liang et al.). Eq. 1-3 are Iscen et al.'s GCN cleaner (ECCV 2020).
"""
