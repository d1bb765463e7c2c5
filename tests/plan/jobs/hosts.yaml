# One node finds itself by its first label, and the other is told its place.
platform: hosts
args: ["--hosts=a.example.test,<b>"]
nodes:
  - {dns: a.example.test, is: worker 0}
  - {dns: b, env: {TRAINIT_HOST_INDEX: "1"}, is: worker 1}
