//! `trainit __generate DIR`: the completions, manual pages and schema, laid out as in `/usr/share`.

use std::fs;
use std::io;
use std::path::Path;

use clap::builder::PossibleValuesParser;
use clap::{Arg, Command, CommandFactory, ValueHint};
use clap_complete::Shell;
use clap_mangen::Man;

use super::args::Cli;
use crate::base::error::{Context, ErrorKind, Result};
use crate::job::settings::{SPECS, job_file_schema, schema};

pub const NAME: &str = "__generate";

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/trainit"),
    (Shell::Zsh, "zsh/site-functions/_trainit"),
    (Shell::Fish, "fish/vendor_completions.d/trainit.fish"),
];

/// What follows `--` is completed as a command line of its own.
const ZSH_START: &str = "_trainit() {
    local dashes=${words[(i)--]}
    if (( dashes < CURRENT )); then
        shift $dashes words
        (( CURRENT -= dashes ))
        _normal
        return
    fi
";

const EXIT_CODES: [(&str, &str); 6] = [
    ("0", "The job succeeded."),
    ("2", "Bad settings."),
    ("65", "Bad data."),
    ("75", "Infrastructure failed, and a retry may help: a lost node, a deadline, a download."),
    ("126, 127", "The command cannot be run, or was not found."),
    ("128+N", "Signal N stopped the job, or killed the first rank that failed."),
];
const OTHER_CODES: &str =
    "Any other code is that of the first rank that failed. Every node exits with the same code.";

pub fn run(dir: &Path) -> Result<u8> {
    let doing = format!("cannot write under {}", dir.display());
    write_all(dir).or_error(ErrorKind::Settings, doing).map(|()| 0)
}

fn write_all(dir: &Path) -> io::Result<()> {
    for (shell, path) in COMPLETIONS {
        write(&dir.join(path), completions(shell).as_bytes())?;
    }
    let mut command = Cli::command();
    command.build();
    write_manual(&command, &dir.join("man/man1"))?;
    write(&dir.join("trainit/job.schema.json"), format!("{:#}\n", job_file_schema()).as_bytes())
}

fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, content)
}

fn completions(shell: Shell) -> String {
    // COMMAND is left out of the top level, where zsh would take the subcommand for it.
    let full = Cli::command();
    let command = Command::new("trainit")
        .version(env!("CARGO_PKG_VERSION"))
        .disable_help_subcommand(true)
        .args(full.get_arguments().filter(|arg| !arg.is_positional()))
        .subcommands(full.get_subcommands().cloned());
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut with_hints(command), "trainit", &mut script);
    let script = String::from_utf8_lossy(&script);
    match shell {
        Shell::Zsh => script.replacen("_trainit() {\n", ZSH_START, 1),
        // The test for "no subcommand yet" fails while a flag still lacks its value.
        Shell::Fish => script.replacen("or return\n", "or return 0\n", 1),
        _ => script.into(),
    }
}

/// Settings are plain text to clap, so their choices come from the schema.
fn with_hints(command: Command) -> Command {
    let hint = |arg: Arg| {
        let spec = SPECS.iter().find(|spec| arg.get_id() == spec.name && !spec.switch);
        let words = spec.map(|spec| schema::suggestions(&(spec.schema)())).unwrap_or_default();
        match arg.get_value_names().and_then(<[_]>::first).map(|name| name.as_str()) {
            _ if !words.is_empty() => arg.value_parser(PossibleValuesParser::new(words)),
            Some("DIR") => arg.value_hint(ValueHint::DirPath),
            Some("FILE") => arg.value_hint(ValueHint::FilePath),
            _ => arg,
        }
    };
    command.mut_args(hint).mut_subcommands(with_hints)
}

/// One page for the command and one for each subcommand, as git has.
fn write_manual(command: &Command, dir: &Path) -> io::Result<()> {
    let about = command.get_long_about().or(command.get_about());
    let parts = [about, command.get_after_long_help().or(command.get_after_help())];
    let text =
        parts.into_iter().flatten().map(ToString::to_string).collect::<Vec<_>>().join("\n\n");
    // The NAME section must be one line, for `whatis`.
    let summary = text.lines().next().unwrap_or_default().trim_end_matches('.').to_owned();
    let usage = command.clone().render_usage().to_string().replacen("Usage:", "", 1);
    let page = command.clone().about(summary).long_about(text).override_usage(usage);
    let page = page.after_help(None::<&str>).after_long_help(None::<&str>);
    // An empty date would be left out, and the source would then be read as the date.
    let page = Man::new(page).date(" ").source(concat!("trainit ", env!("CARGO_PKG_VERSION")));

    let mut rendered = Vec::new();
    page.render(&mut rendered)?;
    let mut roff: String = String::from_utf8_lossy(&rendered).lines().map(typeset).collect();
    if command.get_name() == "trainit" {
        let codes = EXIT_CODES.map(|(code, meaning)| format!(".TP\n{code}\n{meaning}\n")).concat();
        roff += &format!(".SH \"EXIT STATUS\"\n{codes}.PP\n{OTHER_CODES}\n");
    }
    write(&dir.join(page.get_filename()), roff.as_bytes())?;
    let mut shown = command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set());
    shown.try_for_each(|subcommand| write_manual(subcommand, dir))
}

/// The help lays out its examples with spaces, which would not survive the page's own wrapping.
fn typeset(line: &str) -> String {
    match line.strip_prefix("  ") {
        Some(example) if example.starts_with("trainit") => match example.split_once("  ") {
            Some((example, meaning)) => format!(".TP\n\\fB{example}\\fR\n{}\n", meaning.trim()),
            None => format!(".TP\n\\fB{example}\\fR\n"),
        },
        Some(meaning) => format!("\\&{}\n", meaning.trim_start()),
        None => format!("{line}\n"),
    }
}
