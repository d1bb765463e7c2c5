# The stand-alone Compose tool, for a Docker that lacks the plug-in.
programs docker-compose=docker-compose
