//! What is allowed, but is probably not what the user wants.

use bytesize::ByteSize;

use crate::base::error::{Error, Result};
use crate::base::sourced::Sourced;
use crate::job::launcher::StartedBy;
use crate::job::plan::job::Job;
use crate::job::plan::placeholders::{names_in, plain_names};
use crate::job::settings::{Settings, Text};
use crate::os::host::shortages::{LOW_MEMLOCK, MEMLOCK_REMEDY, SHM_REMEDY};

/// Docker's and Kubernetes' default, too little for NCCL or for PyTorch's data loaders.
const DEFAULT_SHM: u64 = 64 << 20;

impl Job {
    pub(super) fn advice(&self, settings: &Settings) -> Vec<String> {
        let resources = if self.ranks.is_distributed { self.resource_warnings() } else { vec![] };
        [self.spelling_warnings(), self.idle_settings(settings), resources].concat()
    }

    fn resource_warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let uses_shm = self.ranks.count > 1 || self.tuning.gpus > 0;
        if let Some(size) = self.facts.shm_bytes().filter(|&size| uses_shm && size <= DEFAULT_SHM) {
            warnings.push(format!(
                "/dev/shm holds only {}, and ranks and data loaders share memory through it; \
                 {SHM_REMEDY}",
                ByteSize(size)
            ));
        }
        if self.cluster.members.len() > 1
            && let Some(limit) = self.facts.memlock_bytes().filter(|&limit| limit < LOW_MEMLOCK)
            && !self.facts.rdma_devices().is_empty()
        {
            warnings.push(format!(
                "this node has RDMA devices, but may lock only {} of memory; {MEMLOCK_REMEDY}",
                ByteSize(limit)
            ));
        }
        warnings
    }

    /// Unknown names reach the program unchanged, so a typo would go unnoticed.
    fn spelling_warnings(&self) -> Vec<String> {
        let templates = self.command.args.iter().flat_map(|arg| &arg.template);
        let texts = templates.chain(&self.user.role.args).chain(&self.user.role.first_args);
        let mut names: Vec<_> = texts.flat_map(Text::plain_parts).flat_map(names_in).collect();
        names.retain(|name| !self.is_placeholder(name));
        let warn = |name: &String| {
            let meant = nearest_placeholder(name)?;
            let remedy = format!("did you mean %{{{meant}}}?");
            Some(format!("%{{{name}}} is no placeholder and stays as it is; {remedy}"))
        };
        names.iter().filter_map(warn).collect()
    }

    /// Variables and keys that were given and change nothing in this job.
    fn idle_settings(&self, settings: &Settings) -> Vec<String> {
        fn idle<T>(setting: &Option<Sourced<T>>, needs: &str, has: bool) -> Option<String> {
            let origin = &setting.as_ref().filter(|_| !has)?.origin;
            Some(format!("{origin} has no effect without {needs}"))
        }
        let telemetry = self.telemetry.as_ref();
        let is_recorded = telemetry.is_some_and(|it| it.record.is_some() || it.results.is_some());
        let has_shell = self.needs_remote_shell();
        let runs_mpirun = self.command.launcher.is(StartedBy::Mpirun);
        let mut warnings = settings.idle_variables(&self.facts);
        let keys = [
            idle(&settings.mpi_options, "the launcher `mpi`", runs_mpirun),
            idle(&settings.remote_shell, "the launcher `mpi` or `leader`", has_shell),
            idle(&settings.hyperparameter_style, "`trainit train`", self.tuning.is_drop_in),
            idle(&settings.labels, "`results` or `record`", is_recorded),
            idle(&settings.sample_interval, "`record`", is_recorded),
        ];
        warnings.extend(keys.into_iter().flatten());
        // A platform's job may be of any shape, but the file's own hosts are all that it has.
        if let Some((roles, hosts)) = settings.roles.as_ref().zip(settings.hosts.as_ref()) {
            for role in roles.value.keys() {
                let is_held = hosts.value.iter().any(|host| host.roles.contains(role));
                let warning = format!("{}: no host has the role `{role}`", roles.origin);
                warnings.extend((!is_held).then_some(warning));
            }
        }
        warnings
    }

    /// In a path that trainit writes to, an unknown name would send every node to one place.
    pub(super) fn refuse_unknown_names(&self, path: &Text) -> Result<()> {
        for part in path.plain_parts() {
            if let Some(name) = names_in(part).iter().find(|name| !self.is_placeholder(name)) {
                let known = plain_names().join(", ");
                let remedy = match nearest_placeholder(name) {
                    Some(meant) => format!("did you mean %{{{meant}}}?"),
                    None => format!("use one of {known}, or write %%{{ for the text itself"),
                };
                return Err(Error::settings(format!("%{{{name}}} is no placeholder")).hint(remedy));
            }
            refuse_malformed_names(&part.to_string_lossy())?;
        }
        Ok(())
    }

    fn is_placeholder(&self, name: &str) -> bool {
        let has_parameter = name.starts_with("port+") || name.starts_with("endpoints.");
        has_parameter || plain_names().contains(&name) || self.user.of_host.contains_key(name)
    }
}

/// Such as `{node_rank}`, `$node_rank` and `%{node_rank`.
fn refuse_malformed_names(path: &str) -> Result<()> {
    let is_malformed = |name: &&str| {
        let rest = path.replace(&format!("%{{{name}}}"), "");
        let forms = [format!("{{{name}}}"), format!("%({name})")];
        let mut starts = ["%{", "%", "$"].iter().map(|sign| format!("{sign}{name}"));
        // `%{role_index}` begins as `%{role` does.
        let ends_there = |start: String| {
            let mut after = rest.split(&start).skip(1);
            after.any(|text| !text.starts_with(|c: char| c.is_alphanumeric() || "_+.".contains(c)))
        };
        forms.iter().any(|form| rest.contains(form)) || starts.any(ends_there)
    };
    let Some(name) = plain_names().into_iter().find(is_malformed) else { return Ok(()) };
    Err(Error::settings(format!("`{name}` is not written as a placeholder"))
        .hint(format!("write %{{{name}}}")))
}

fn nearest_placeholder(name: &str) -> Option<&'static str> {
    let distance = |known: &&str| strsim::osa_distance(&name.to_lowercase(), known);
    plain_names().into_iter().min_by_key(distance).filter(|known| distance(known) <= 2)
}
