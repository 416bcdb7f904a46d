"""Programs written for a release keep working, and what it stored keeps opening.

Each folder of releases/ holds what record.py saw one release do. A test allows additions, and fails on a removal or a
change. Only the public interface is used here, so that the same code runs against every release.
"""
