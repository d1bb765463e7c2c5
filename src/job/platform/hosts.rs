//! A cluster that the user lists in the `hosts` setting.

use super::description::{Task, Told};
use crate::base::sourced::Sourced;
use crate::job::settings::Host;

/// A task for each role of each host, and for each task the place of its host in the list.
pub fn tasks(hosts: &Sourced<Vec<Host>>) -> (Told<Vec<Task>>, Vec<usize>) {
    let (mut tasks, mut entries) = (Vec::new(), Vec::new());
    for (entry, host) in hosts.value.iter().enumerate() {
        for (offset, &role) in host.roles.iter().enumerate() {
            let port = host.port.and_then(|port| port.checked_add(offset.try_into().ok()?));
            tasks.push(Task { role, host: Some(host.address.clone()), port, joins: true });
            entries.push(entry);
        }
    }
    (Told::known(tasks, &hosts.origin), entries)
}
