//! Stands in on `PATH` for a launcher that the command's script calls: fits the call to the job, and
//! then becomes the real launcher.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use crate::base::error::{Context, Result};
use crate::job::programs::{Call, Shape};
use crate::node::process::environment::Environment;
use crate::node::process::program::Program;
use crate::node::process::run_dir::{RunDir, own_path};

const FOLDER: &str = "launchers";
const SHAPE_FILE: &str = ".trainit-shape";
/// Says that a call has been fitted, so a later one may be a job of its own, such as an evaluation.
const FITTED_FILE: &str = ".trainit-fitted";
const ONE_NODE: [(&str, &str); 2] = [("PET_NNODES", "1"), ("PET_NODE_RANK", "0")];

/// Puts a stand-in for each of `names` first on the `PATH` of `env`.
pub fn install(
    names: &[&str],
    shape: &Shape,
    run_dir: &RunDir,
    env: &mut Environment,
) -> Result<()> {
    let folder = run_dir.path().join(FOLDER);
    // An earlier attempt may have left one.
    let _ = std::fs::remove_file(folder.join(FITTED_FILE));
    let own = own_path()?;
    let link = |name: &&str| match folder.join(name) {
        link if link.is_symlink() => Ok(()),
        link => std::os::unix::fs::symlink(&own, link),
    };
    std::fs::create_dir_all(&folder)
        .and_then(|()| std::fs::write(folder.join(SHAPE_FILE), serde_json::to_vec(shape)?))
        .and_then(|()| names.iter().try_for_each(link))
        .or_infrastructure(format_args!("writing in {}", folder.display()))?;
    env.prepend("PATH", &folder);
    Ok(())
}

/// Whether a stand-in on this `PATH` has fitted a call already.
pub fn has_fitted_one(env: &Environment) -> bool {
    let mut folders = std::env::split_paths(env.get("PATH").unwrap_or_default());
    folders.next().is_some_and(|folder| folder.join(FITTED_FILE).exists())
}

pub fn write_files(files: &[(PathBuf, String)]) -> Result<()> {
    files.iter().try_for_each(|(path, text)| {
        std::fs::write(path, text).or_infrastructure(format_args!("writing {}", path.display()))
    })
}

/// Returns only if the launcher is refused or cannot run.
pub fn run(name: &str, arguments: &[OsString]) -> Result<u8> {
    crate::os::init::release_signals();
    let mut env = Environment::of_this_process();
    let path = env.get("PATH").unwrap_or_default();
    let (ours, others): (Vec<_>, Vec<_>) =
        std::env::split_paths(path).partition(|folder| folder.join(SHAPE_FILE).exists());
    env.set("PATH", std::env::join_paths(others).or_infrastructure("reading PATH")?);
    let mut argv = arguments.to_vec();
    let words: Vec<_> = argv.iter().map(|word| word.to_string_lossy()).collect();
    let shape = ours.first().and_then(|folder| std::fs::read(folder.join(SHAPE_FILE)).ok());
    let shape = shape.and_then(|json| serde_json::from_slice::<Shape>(&json).ok());
    if let Some((call, shape)) = Call::find(&words).filter(Call::starts_ranks).zip(shape) {
        let given = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let mark = ours[0].join(FITTED_FILE);
        match call.with_config(Path::new("."), &given).fit(&shape, &given) {
            Ok(fitted) => {
                // A user who cannot write here has every call checked.
                let _ = std::fs::write(mark, "");
                write_files(&fitted.files)?;
                fitted.apply(&mut argv);
                fitted.vars.into_iter().for_each(|(name, value)| env.set(name, value));
            }
            Err(_) if mark.exists() => {
                ONE_NODE.into_iter().for_each(|(name, to)| env.set(name, to))
            }
            Err(refusal) => return Err(refusal),
        }
    }
    let program = Program { name: name.as_ref(), env: &env, dir: None };
    let error = std::process::Command::new(name).args(&argv[1..]).envs(env.iter()).exec();
    Err(program.explain(&error))
}
