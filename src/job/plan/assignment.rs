//! This node's part in one attempt.

use std::path::PathBuf;

use super::command::Command;
use super::job::Job;
use crate::base::cluster::{Member, Peer, Roster};
use crate::job::framework::Layout;
use crate::job::launcher::StartedBy;

#[derive(Debug, Clone)]
pub struct Assignment {
    /// 0 for the first.
    pub attempt: u32,
    /// Who takes part, and with which ranks.
    pub roster: Roster,
    /// The interface that reaches the peers.
    pub interface: Option<String>,
    pub command: Command,
    pub files: RuntimeFiles,
    /// The newest whole save, as an absolute path.
    pub resume_from: Option<PathBuf>,
}

/// All are `None` when only planning, and for a plain init.
#[derive(Debug, Clone, Default)]
pub struct RuntimeFiles {
    /// This node's private directory.
    pub run_dir: Option<PathBuf>,
    /// Where the ranks' error files go.
    pub error_dir: Option<PathBuf>,
    pub heartbeat: Option<PathBuf>,
}

impl Assignment {
    /// As far as this node knows it alone. Peers are assumed to be of this node's size, and an
    /// elastic job to be full.
    pub fn provisional(job: &Job, command: &Command) -> Self {
        let peer = |member: &Member| Peer {
            member: member.clone(),
            procs: if member.role.trains() { job.ranks.count.max(1) } else { 0 },
            address: None,
        };
        let (mut peers, mut me) =
            (Vec::from_iter(job.cluster.members.iter().map(peer)), job.cluster.me);
        if let Some(max) = job.cluster.elastic.map(|size| size.max as usize) {
            let spares = max..job.trainers().count();
            if spares.contains(&me) {
                let Member { index, node_rank, .. } = peers[max - 1].member;
                peers[max - 1].member = Member { index, node_rank, ..job.me().clone() };
                me = max - 1;
            } else if me >= spares.end {
                me -= spares.len();
            }
            peers.drain(spares);
        }
        Self {
            attempt: 0,
            roster: Roster { peers, me },
            interface: job.network.interface.clone(),
            command: command.clone(),
            files: RuntimeFiles::default(),
            resume_from: job.promised_save(),
        }
    }

    pub fn world_size(&self) -> u32 {
        self.roster.peers.iter().map(|peer| peer.procs).sum()
    }

    pub fn me(&self) -> &Peer {
        &self.roster.peers[self.roster.me]
    }

    pub(super) fn layout(&self, job: &Job) -> Layout<'_> {
        let one_a_node = self.command.launcher.is(StartedBy::Command);
        Layout::new(&self.roster, job.network.base_port.value, one_a_node)
    }
}
