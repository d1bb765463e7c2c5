# The binary alone, for `COPY --from=trainit /trainit /usr/local/bin/`. Run `make build` first.
FROM scratch
COPY dist/trainit /trainit
ENTRYPOINT ["/trainit"]
