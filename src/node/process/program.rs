//! Finds the program that a command names, and says precisely why it cannot run.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::environment::Environment;
use crate::base::error::ErrorKind::{CommandNotFound, Infrastructure, NotExecutable, Settings};
use crate::base::error::{Error, Result};

pub struct Program<'a> {
    pub name: &'a OsStr,
    pub env: &'a Environment,
    /// Where it would run.
    pub dir: Option<&'a Path>,
}

impl Program<'_> {
    /// What can be known without running it.
    pub fn check(&self) -> Result<PathBuf> {
        let not_found = || self.explain(&io::Error::from_raw_os_error(libc::ENOENT));
        let path = self.locate().ok_or_else(not_found)?;
        access(&path, AccessFlags::X_OK).map_err(|errno| self.explain(&errno.into()))?;
        if !path.is_file() {
            return Err(self.explain(&io::Error::from_raw_os_error(libc::EISDIR)));
        }
        let line = first_line(&path);
        let Some(words) = line.strip_prefix("#!") else { return Ok(path) };
        let has_interpreter = match words.split_whitespace().collect::<Vec<_>>()[..] {
            _ if line.ends_with('\r') => false,
            [env, name] if env.ends_with("/env") => {
                Path::new(env).exists() && self.env.programs(name).next().is_some()
            }
            [interpreter, ..] => Path::new(interpreter).exists(),
            [] => true,
        };
        if has_interpreter { Ok(path) } else { Err(not_found()) }
    }

    /// Its path, if it is text.
    pub fn as_script(&self) -> Option<PathBuf> {
        self.locate().filter(|path| !first_line(path).contains('\0'))
    }

    fn locate(&self) -> Option<PathBuf> {
        if self.name.as_encoded_bytes().contains(&b'/') {
            let path = self.dir.unwrap_or(".".as_ref()).join(self.name);
            std::path::absolute(path).ok().filter(|path| path.exists())
        } else {
            self.env.programs(self.name.to_str()?).next()
        }
    }

    pub fn explain(&self, error: &io::Error) -> Error {
        let (program, dir) = (self.name.to_string_lossy(), self.dir);
        // It may be a whole command line, or an assignment that was meant for a shell.
        let shown = crate::base::secret::redact_script(&program);
        let failed = |kind, why: &str| Error::new(kind, format!("cannot run `{shown}`: {why}"));
        if let Some(dir) = dir.filter(|dir| !dir.is_dir()) {
            return failed(Settings, &format!("there is no folder {}", dir.display()));
        }
        let found = self.locate().map(|path| first_line(&path));
        match (error.raw_os_error().unwrap_or(libc::ENOENT), found) {
            (libc::ENOENT, Some(line)) if line.ends_with('\r') => {
                failed(CommandNotFound, "its `#!` line ends in a carriage return")
                    .hint("save the script with Unix line endings")
            }
            (libc::ENOENT, Some(line)) if line.starts_with("#!") => {
                failed(CommandNotFound, &format!("its interpreter is missing ({line})"))
                    .hint("install it in the image, or name an interpreter before the script")
            }
            (libc::ENOENT, Some(_)) => failed(CommandNotFound, "its dynamic loader is missing")
                .hint("it was built for another C library than this image has"),
            (libc::ENOENT | libc::ENOTDIR, _) => {
                let here = dir.unwrap_or(".".as_ref()).join(&*program).is_file();
                failed(CommandNotFound, "command not found").hint(match here {
                    true => format!("write `./{program}`, or name its interpreter first"),
                    false => "check its spelling, the image and PATH".to_owned(),
                })
            }
            (libc::EACCES, _) => failed(NotExecutable, "it is not executable")
                .hint("run `chmod +x` on it, or name its interpreter first"),
            (libc::EAGAIN | libc::ENOMEM | libc::EMFILE, _) => {
                failed(Infrastructure, &error.to_string())
            }
            _ => failed(NotExecutable, &error.to_string()),
        }
    }
}

fn first_line(path: &Path) -> String {
    let mut start = Vec::new();
    // A file that cannot be read has no first line to blame.
    let _ = File::open(path).and_then(|file| file.take(256).read_to_end(&mut start));
    String::from_utf8_lossy(&start).split('\n').next().unwrap_or_default().to_owned()
}
