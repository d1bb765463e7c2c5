"""Uses the extension that `trainit fleet init` built."""

import ringsum

print(f"ringsum {ringsum.revision} on {ringsum.backend}: 2 + 3 = {ringsum.add(2, 3)}")
