//! The binaries that may be copied to hosts, and which of them fits a host.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::base::digest::Digest;
use crate::base::error::{Context, Error, ErrorKind, Result};

const PT_INTERP: u32 = 3;
/// ELF's machine numbers, as `uname -m` spells them.
const MACHINES: [(u16, &str); 4] =
    [(62, "x86_64"), (183, "aarch64"), (21, "ppc64le"), (243, "riscv64")];

pub struct Binary {
    path: PathBuf,
    /// Read once, so that a rebuild in the meantime cannot change what is sent.
    pub bytes: Vec<u8>,
    machine: &'static str,
    is_static: bool,
    /// Its name on a host; it changes with the content.
    pub name: String,
}

impl Binary {
    /// Those that the user supplied, then this program.
    pub fn all(supplied: &[PathBuf]) -> Result<Vec<Self>> {
        let mut binaries = Vec::new();
        for path in supplied {
            let binary = Self::open(path)?;
            binary.check_static()?;
            binaries.push(binary);
        }
        if binaries.iter().all(|b| b.machine != std::env::consts::ARCH) {
            let own =
                std::env::current_exe().or_infrastructure("cannot find trainit's own file")?;
            binaries.push(Self::open(&own)?);
        }
        Ok(binaries)
    }

    /// `system` is what `uname -sm` printed there.
    pub fn for_host<'a>(all: &'a [Self], system: &str) -> Result<&'a Self> {
        let Some(machine) = system.strip_prefix("Linux ") else {
            return Err(Error::settings(format!("the host runs {system}; trainit needs Linux")));
        };
        let Some(binary) = all.iter().find(|binary| binary.machine == machine) else {
            let have: Vec<_> = all.iter().map(|binary| binary.machine).collect();
            let message =
                format!("the host is {machine}, and trainit is for {}", have.join(" and "));
            let hint = format!("pass a static trainit for {machine} with `--binary FILE`");
            return Err(Error::settings(message).hint(hint));
        };
        binary.check_static().map(|()| binary)
    }

    fn open(path: &Path) -> Result<Self> {
        let doing = format!("cannot read the binary {}", path.display());
        let mut file = File::open(path).or_error(ErrorKind::Settings, &doing)?;
        let Some((machine, is_static)) = read_elf(&file) else {
            let message = format!("{} is no 64-bit Linux program", path.display());
            return Err(Error::settings(message).hint("`--binary` takes a static build of trainit"));
        };
        let (mut bytes, mut digest) = (Vec::new(), Digest::default());
        let read = file.read_to_end(&mut bytes).and_then(|_| digest.add_reader(&bytes[..]));
        read.or_infrastructure(doing)?;
        let name = format!("trainit-{}", digest.finish());
        Ok(Self { path: path.to_owned(), bytes, machine, is_static, name })
    }

    fn check_static(&self) -> Result<()> {
        if self.is_static {
            return Ok(());
        }
        let path = self.path.display();
        Err(Error::settings(format!("{path} is not static, so hosts may lack its libraries"))
            .hint("build trainit with `make build` and pass `--binary dist/trainit`"))
    }
}

/// The machine of a 64-bit little-endian ELF file, and whether it runs without a loader.
fn read_elf(file: &File) -> Option<(&'static str, bool)> {
    fn at<const N: usize>(file: &File, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    }
    if at(file, 0)? != *b"\x7fELF\x02\x01" {
        return None;
    }
    let number = u16::from_le_bytes(at(file, 18)?);
    let (_, machine) = MACHINES.into_iter().find(|(known, _)| *known == number)?;
    let table = u64::from_le_bytes(at(file, 32)?);
    let entry_size = u64::from(u16::from_le_bytes(at(file, 54)?));
    for entry in 0..u64::from(u16::from_le_bytes(at(file, 56)?)) {
        if u32::from_le_bytes(at(file, table.checked_add(entry * entry_size)?)?) == PT_INTERP {
            return Some((machine, false));
        }
    }
    Some((machine, true))
}
