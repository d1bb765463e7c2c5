# tini, the init that start-up is measured against.
programs tini=tini
