"""Jobs on a Ray cluster.

Ray reads its settings as it is imported, so the modules that import it are imported only once
`connection.connected` has been entered.
"""
