//! Keeps glibc from loading the image's name-service modules, which crash a static binary.

/// Must run before any thread starts and before any name or user is looked up.
pub fn use_builtin_lookups() {
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::{c_char, c_int};

        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        for (database, services) in
            [(c"passwd", c"files"), (c"group", c"files"), (c"hosts", c"files dns")]
        {
            // SAFETY: both strings are static and end in NUL. Only an unknown database fails.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    }
}
