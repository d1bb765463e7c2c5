//! mpirun's hostfile and command line, for each flavour. Pure.

use crate::base::error::{Error, Result};
use crate::job::programs::REMOTE_SHELL;

/// Each node has trainit at a path of its own, which its daemon's environment names.
const SHIM: [&str; 3] = ["/bin/sh", "-c", r#"exec "$TRAINIT_NODE_BINARY" __rank"#];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flavour {
    OpenMpi4,
    OpenMpi5,
    Mpich,
    Intel,
}

pub struct Layout {
    /// Names and slots. mpirun runs on the first.
    pub hosts: Vec<(String, u32)>,
    pub leader_address: String,
    pub ranks: u32,
}

impl std::fmt::Display for Flavour {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::OpenMpi4 => "Open MPI 4 or earlier",
            Self::OpenMpi5 => "Open MPI 5 or later",
            Self::Mpich => "MPICH",
            Self::Intel => "Intel MPI",
        })
    }
}

impl Flavour {
    pub fn from_version(text: &str) -> Option<Self> {
        if text.contains("Intel(R)") {
            Some(Self::Intel)
        } else if text.contains("HYDRA") {
            Some(Self::Mpich)
        } else {
            let (_, version) = text.split_once("(Open MPI) ").or(text.split_once("(OpenRTE) "))?;
            let major: u32 = version.split('.').next()?.parse().ok()?;
            Some(if major >= 5 { Self::OpenMpi5 } else { Self::OpenMpi4 })
        }
    }

    /// MPICH's launcher tells its proxies `ADDRESS:PORT`, which they split at the first colon.
    pub fn check_leader(self, address: &str) -> Result<()> {
        if self != Self::Mpich || !address.contains(':') {
            return Ok(());
        }
        Err(Error::settings(format!("MPICH cannot use IPv6, and the leader is at {address}"))
            .hint("give the nodes IPv4 addresses, or use Open MPI"))
    }

    pub fn hostfile(self, layout: &Layout) -> String {
        let line = |(place, (host, slots)): (usize, &(String, u32))| match (self, place) {
            // The leader's listed name may not be one that mpirun knows as its own.
            (Self::OpenMpi4 | Self::OpenMpi5, 0) => format!("localhost slots={slots}\n"),
            (Self::OpenMpi4 | Self::OpenMpi5, _) => format!("{host} slots={slots}\n"),
            (_, 0) => format!("{}:{slots}\n", layout.leader_address),
            _ => format!("{host}:{slots}\n"),
        };
        layout.hosts.iter().enumerate().map(line).collect()
    }

    pub fn arguments(
        self,
        layout: &Layout,
        hostfile: &str,
        user_options: &[String],
    ) -> Vec<String> {
        let Layout { ranks, leader_address: leader, .. } = layout;
        let hosts = layout.hosts.len();
        let hostfile_option = match self {
            Self::OpenMpi4 | Self::OpenMpi5 => "--hostfile",
            Self::Mpich => "-f",
            Self::Intel => "-machinefile",
        };
        // The daemons stay attached, so that their end is noticed and they end with the job.
        let defaults = match self {
            Self::OpenMpi4 => format!(
                "--allow-run-as-root --bind-to none --map-by slot --mca plm rsh \
                 --mca plm_rsh_agent {REMOTE_SHELL} --mca plm_rsh_no_tree_spawn 1 \
                 --mca plm_rsh_pass_environ_mca_params 0 --mca plm_rsh_num_concurrent {hosts} \
                 --mca orte_leave_session_attached 1 --mca orte_keep_fqdn_hostnames 1 \
                 --mca if_base_do_not_resolve 1 --mca ras ^slurm,gridengine,tm,lsf"
            ),
            Self::OpenMpi5 => format!(
                "--allow-run-as-root --bind-to none --map-by slot --prtemca plm ssh \
                 --prtemca plm_ssh_agent {REMOTE_SHELL} --prtemca plm_ssh_no_tree_spawn 1 \
                 --prtemca plm_ssh_pass_environ_mca_params 0 --prtemca plm_ssh_num_concurrent {hosts} \
                 --leave-session-attached --prtemca prte_keep_fqdn_hostnames 1 \
                 --prtemca ras ^slurm,gridengine,pbs,lsf"
            ),
            Self::Mpich => {
                format!("-launcher ssh -launcher-exec {REMOTE_SHELL} -localhost {leader} -genvnone")
            }
            Self::Intel => format!(
                "-bootstrap ssh -bootstrap-exec {REMOTE_SHELL} -localhost {leader} -branch-count 0 -genvnone"
            ),
        };
        // The leader's folder may not exist elsewhere; each rank starts in its own node's.
        let defaults = format!("-np {ranks} -wdir / {defaults}");
        let words = [hostfile_option, hostfile].into_iter().chain(defaults.split(' '));
        let mut arguments = merge(words.chain(user_options.iter().map(String::as_str)));
        if self == Self::OpenMpi5 {
            // Scripts for version 4 spell these with one dash, which version 5 refuses.
            let is_old =
                |word: &&mut String| ["-bind-to", "-map-by", "-rank-by"].contains(&&***word);
            arguments.iter_mut().filter(is_old).for_each(|word| word.insert(0, '-'));
        }
        arguments.extend(SHIM.map(String::from));
        arguments
    }
}

/// Drops each option that a later one sets again: mpirun refuses some when given twice.
fn merge<'a>(words: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut options: Vec<Vec<&str>> = Vec::new();
    for word in words {
        match options.last_mut() {
            Some(option) if !word.starts_with('-') || option.len() < least_length(option[0]) => {
                option.push(word)
            }
            _ => options.push(vec![word]),
        }
    }
    let keys: Vec<_> = options.iter().map(|option| key(option)).collect();
    let kept = options.iter().enumerate().filter(|(at, _)| !keys[at + 1..].contains(&keys[*at]));
    kept.flat_map(|(_, option)| option.iter().map(|word| word.to_string())).collect()
}

/// The value of these may itself start with a dash.
fn least_length(option: &str) -> usize {
    if option.ends_with("mca") || option.ends_with("env") { 3 } else { 1 }
}

/// What an option sets, whichever way it is spelled.
fn key(option: &[&str]) -> String {
    let before_value = |word: &str| word.split('=').next().unwrap_or_default().to_owned();
    let name = before_value(option[0].trim_start_matches('-'));
    let subject = before_value(option.get(1).unwrap_or(&""));
    let parameter = subject.replace("plm_ssh_", "plm_rsh_").replace("prte_", "orte_");
    match name.as_str() {
        "np" | "n" | "c" => "np".to_owned(),
        "host" | "hosts" | "H" | "hostfile" | "machinefile" | "f" => "hosts".to_owned(),
        "wd" | "wdir" => "wdir".to_owned(),
        "bind-to" | "bind-to-core" | "bind-to-socket" => "bind-to".to_owned(),
        "map-by" | "N" | "npernode" | "pernode" | "npersocket" | "bynode" | "rankfile" | "rf" => {
            "map-by".to_owned()
        }
        "genvnone" | "genvall" | "genvlist" => "genvlist".to_owned(),
        "x" | "genv" | "env" => format!("variable {subject}"),
        _ if name.ends_with("mca") => format!("parameter {parameter}"),
        _ => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout() -> Layout {
        let hosts = vec![("algo-1".into(), 2), ("algo-2".into(), 4)];
        Layout { hosts, leader_address: "10.0.0.1".into(), ranks: 6 }
    }

    fn line(flavour: Flavour, options: &str) -> String {
        let options: Vec<_> = options.split_whitespace().map(String::from).collect();
        flavour.arguments(&layout(), "hostfile", &options).join(" ")
    }

    #[test]
    fn tells_the_flavours_apart() {
        for (text, flavour) in [
            ("mpirun (Open MPI) 4.1.4\n", Some(Flavour::OpenMpi4)),
            ("mpiexec (OpenRTE) 4.0.3\n", Some(Flavour::OpenMpi4)),
            ("mpirun (Open MPI) 5.0.11\n", Some(Flavour::OpenMpi5)),
            ("HYDRA build details:\n", Some(Flavour::Mpich)),
            ("Intel(R) MPI Library for Linux* OS, Version 2021.11\n", Some(Flavour::Intel)),
            ("error while loading shared libraries", None),
        ] {
            assert_eq!(Flavour::from_version(text), flavour, "{text}");
        }
    }

    #[test]
    fn hostfiles_and_command_lines() {
        assert_eq!(Flavour::OpenMpi5.hostfile(&layout()), "localhost slots=2\nalgo-2 slots=4\n");
        assert_eq!(Flavour::Mpich.hostfile(&layout()), "10.0.0.1:2\nalgo-2:4\n");
        insta::assert_snapshot!(line(Flavour::Mpich, ""), @r#"-f hostfile -np 6 -wdir / -launcher ssh -launcher-exec trainit-rsh -localhost 10.0.0.1 -genvnone /bin/sh -c exec "$TRAINIT_NODE_BINARY" __rank"#);
    }

    #[test]
    fn the_users_option_replaces_the_default_however_it_is_spelled() {
        let options =
            "-bind-to core -n 3 -mca plm_rsh_no_tree_spawn 0 -x A=1 -x B -x A=2 -mca depth -1";
        for flavour in [Flavour::OpenMpi4, Flavour::OpenMpi5] {
            let line = line(flavour, options);
            assert!(line.contains("-bind-to core -n 3 -mca plm_rsh_no_tree_spawn 0 -x B -x A=2 -mca depth -1 /bin/sh"), "{line}");
            for gone in ["--bind-to none", "-np", "no_tree_spawn 1"] {
                assert!(!line.contains(gone), "{line}");
            }
        }
    }
}
