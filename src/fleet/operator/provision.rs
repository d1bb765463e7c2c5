//! Tells each host what its folder should hold, and sends it the products that it lacks.

use super::build::Built;
use super::host_plan::HostPlan;
use super::hosts::{Host, Hosts, unexpected};
use super::job::FleetJob;
use crate::base::error::Result;
use crate::base::outcome::Failure;
use crate::fleet::files;
use crate::fleet::protocol::{Identity, Occasion, Product, Provision, Reply, Request};

pub fn provision(hosts: &mut Hosts, identity: &Identity, built: &[Built], occasion: Occasion) {
    let job = hosts.job;
    hosts.each(|host| {
        let expanded = with_own_variables(host, job, Some(occasion))?;
        let plan = expanded.as_ref().unwrap_or(host.plan);
        let wanted = Provision {
            job: identity.clone(),
            occasion,
            data: plan.data.clone(),
            limits: job.settings.transfer_limits(),
            products: built.iter().map(|built| product(built, plan)).collect::<Result<_>>()?,
            setup: plan.setup.clone(),
            env: plan.env.clone(),
            exports: job.fleet.exports.clone(),
        };
        let link = host.link()?;
        let mut reply = link.ask(&Request::Provision(wanted))?;
        while let Reply::Wants(position) = reply
            && let Some(Built { files, .. }) = built.get(position)
        {
            link.send_archive(|tar| {
                files.iter().try_for_each(|(path, name)| files::add(tar, path, name))
            })?;
            reply = link.reply()?;
        }
        if link.uploaded {
            host.notes.push("copied trainit".into());
        }
        host.accept(reply)
    });
}

/// The host's plan with the job file's variables expanded, or `None` if the file names none.
/// With no `occasion`, the host's exports stay as they are.
pub fn with_own_variables(
    host: &mut Host,
    job: &FleetJob,
    occasion: Option<Occasion>,
) -> Result<Option<HostPlan>, Failure> {
    let names: Vec<String> = job.settings.variables_named().into_iter().map(Into::into).collect();
    if names.is_empty() {
        return Ok(None);
    }
    let exports = occasion.map(|_| job.fleet.exports.clone()).unwrap_or_default();
    let request =
        Request::Variables { names, exports, occasion: occasion.unwrap_or(Occasion::Run) };
    match host.link()?.ask(&request)? {
        Reply::Variables(told) => {
            Ok(Some(job.with_variables(host.plan, told, occasion == Some(Occasion::Run))?))
        }
        other => Err(unexpected(&other)),
    }
}

fn product(Built { entry, name, digest, .. }: &Built, plan: &HostPlan) -> Result<Product> {
    let expand = |script: &Option<String>| script.as_ref().map(|it| plan.expand(it)).transpose();
    Ok(Product {
        name: name.clone(),
        digest: digest.clone(),
        dest: entry.dest.clone(),
        install: expand(&entry.install)?,
        uninstall: expand(&entry.uninstall)?,
    })
}
