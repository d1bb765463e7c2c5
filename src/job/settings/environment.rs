//! The `TRAINIT_` variables: which are settings, and which have no effect.

use super::layers::Given;
use super::spelling::{canonical, nearest};
use super::table::{FILE_ONLY_KEYS, SPECS, Settings, Spec};
use crate::base::secret::TOKEN_VARIABLE;
use crate::os::host::Facts;

const PREFIX: &str = "TRAINIT_";
pub const FILE_VARIABLE: &str = "TRAINIT_FILE";
/// `TRAINIT_` variables that are not settings and earn no warning. Other modules, trainit's
/// children, or its own scripts and tests read them.
const NO_SETTINGS: [&str; 14] = [
    "HDFS_CLIENT",
    "SYSROOT",
    "ATTEMPT",
    "GIT_URL",
    "HEARTBEAT_FILE",
    "HOSTFILE",
    "NODE_BINARY",
    "NODE_DIR",
    "NODE_HOSTNAME",
    "RESUME_FROM",
    "BIN",
    "IMAGE",
    "LAB",
    "TEST_HDFS",
];

/// `TRAINIT_JOIN_TIMEOUT` for `join-timeout`.
pub fn variable_for(name: &str) -> String {
    format!("{PREFIX}{}", name.to_ascii_uppercase().replace('-', "_"))
}

/// What follows the prefix, spelt as a key.
fn key_of(variable: &str) -> Option<String> {
    let (start, rest) = variable.split_at_checked(PREFIX.len())?;
    start.eq_ignore_ascii_case(PREFIX).then(|| canonical(rest))
}

fn spec_of(variable: &str) -> Option<&'static Spec> {
    let key = key_of(variable)?;
    SPECS.iter().find(|spec| spec.name == key)
}

/// At most one variable for each setting. Of several spellings, the one in capitals wins.
pub fn given_by_variables(facts: &Facts) -> Vec<Given<'_>> {
    let given = facts.vars().filter_map(|(variable, text)| {
        let setting = spec_of(variable).filter(|_| !is_service_link(variable, text))?.name;
        Some(Given { setting, variable, text })
    });
    let mut given: Vec<_> = given.collect();
    given.sort_by_key(|it| (it.setting, it.variable != variable_for(it.setting)));
    given.dedup_by_key(|it| it.setting);
    given
}

/// Whether Kubernetes made the variable from the name of a Service, such as `trainit` or `master`.
pub fn is_service_link(name: &str, value: &str) -> bool {
    let is_address = ["tcp://", "udp://", "sctp://"].iter().any(|start| value.starts_with(start));
    let words: Vec<_> = name.split('_').collect();
    let names_port = |words: &[&str]| match words {
        ["PORT", number, "TCP" | "UDP" | "SCTP"] => number.parse::<u16>().is_ok(),
        _ => false,
    };
    (name.ends_with("_PORT") && is_address)
        || name.ends_with("_SERVICE_HOST")
        || words.windows(2).any(|pair| pair == ["SERVICE", "PORT"])
        || words.windows(3).any(names_port)
}

impl Settings {
    /// A warning for each `TRAINIT_` variable, inherited or in `env`, that changes nothing.
    pub fn idle_variables(&self, facts: &Facts) -> Vec<String> {
        let mut used = self.variables_named();
        used.extend(given_by_variables(facts).iter().map(|given| given.variable));
        let in_flags = self.flags_from_env.iter().flat_map(|all| all.value.keys());
        used.extend(in_flags.map(String::as_str));
        used.extend([FILE_VARIABLE, TOKEN_VARIABLE]);
        let of_inherited = |(name, value): (&str, &str)| {
            let key = key_of(name)?;
            let is_ours = name.strip_prefix(PREFIX).is_some_and(|rest| NO_SETTINGS.contains(&rest));
            let is_idle = !(is_ours || used.contains(&name) || is_service_link(name, value));
            is_idle.then(|| why_idle(name, &key))
        };
        let of_roles = self.roles.iter().flat_map(|roles| roles.value.values()).map(|it| &it.env);
        let in_env = self.env.iter().map(|env| &env.value).chain(of_roles).flat_map(|e| e.keys());
        let of_env = |name: &String| {
            let remedy = match spec_of(name) {
                Some(spec) => format!("set `{}` itself", spec.name),
                None if name == TOKEN_VARIABLE => "set it for trainit, or use `token-file`".into(),
                None if key_of(name).is_none() || used.contains(&name.as_str()) => return None,
                None => "set it for trainit, if it is meant for trainit".into(),
            };
            Some(format!("{name} in `env` reaches only the command, and not trainit; {remedy}"))
        };
        facts.vars().filter_map(of_inherited).chain(in_env.filter_map(of_env)).collect()
    }
}

fn why_idle(name: &str, key: &str) -> String {
    if let Some(spec) = spec_of(name) {
        return format!("{name} is ignored, because another variable sets `{}`", spec.name);
    }
    if key == "command" || FILE_ONLY_KEYS.iter().any(|(known, ..)| *known == key) {
        return format!("{name} is ignored; give `{key}` in the job file");
    }
    let known = SPECS.iter().map(|spec| spec.name).chain(["file", "token"]);
    let advice = match nearest(key, known) {
        Some(meant) if strsim::jaro_winkler(key, meant) > 0.8 => {
            format!("did you mean {}?", variable_for(meant))
        }
        _ => "`trainit --help` lists the settings".into(),
    };
    format!("{name} is no setting and is ignored; {advice}")
}
