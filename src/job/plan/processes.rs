//! From a job and its roster to this node's processes.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::job::Job;
use super::placeholders::Values;
use super::{Attempt, Plan, Process, machine};
use crate::base::cluster::{Member, Peer, Placement, Role, Roster};
use crate::base::error::{Error, Result};
use crate::base::sourced::Vars;
use crate::job::framework::{Context, Layout, Out, Scope, Task};
use crate::job::settings::value::choice_name;
use crate::job::settings::{Framework, Launcher, Problems};

impl Job {
    pub fn me(&self) -> &Member {
        &self.cluster.members[self.cluster.me]
    }

    /// The roster as far as this node knows it alone. Peers are assumed to be of this node's size.
    pub fn provisional_roster(&self) -> Roster {
        let peer = |member: &Member| Peer {
            member: member.clone(),
            procs: if member.role.trains() { self.procs.max(1) } else { 0 },
            address: None,
        };
        Roster { peers: self.cluster.members.iter().map(peer).collect(), me: self.cluster.me }
    }

    /// What must be equal on all nodes of one job, in words that a refusal can show.
    pub fn shape(&self) -> String {
        let mut counts = BTreeMap::new();
        for member in self.cluster.members.iter().filter(|member| member.joins) {
            *counts.entry(member.role).or_insert(0) += 1;
        }
        let roles: Vec<_> = counts.iter().map(|(role, count)| format!("{count} {role}")).collect();
        let members =
            self.decided.open_total.map_or(roles.join(" + "), |all| format!("{all} nodes"));
        // One node may have staged the script already, and another not.
        let launcher =
            if self.decided.launcher_follows_script { Launcher::Process } else { self.launcher };
        let (launcher, port) = (choice_name(&launcher), self.decided.base_port);
        let restarts = self.limits.max_restarts;
        format!("{members}, launcher {launcher}, base-port {port}, max-restarts {restarts}")
    }

    /// Whether the whole job is one process, which then keeps stdin and unprefixed output.
    pub fn is_lone(&self) -> bool {
        let one_process = match self.launcher {
            Launcher::Process | Launcher::Node => self.procs <= 1,
            Launcher::Mpi | Launcher::Leader => false,
        };
        let alone =
            self.cluster.members.len() == 1 || (self.decided.managed && self.gang.is_none());
        one_process && alone && self.program.sidecars.is_empty()
    }

    /// A lone command that is no launcher: it gets every signal as it comes, and keeps its own code.
    pub fn is_bare_command(&self) -> bool {
        self.is_lone() && self.launcher == Launcher::Process
    }

    /// A lone command with no platform in sight: trainit is then an init and sets nothing.
    pub fn is_plain_init(&self) -> bool {
        self.is_lone() && self.cluster.platform.is_none()
    }

    /// Whether this is the node that runs mpirun, or the command under `--launcher leader`.
    pub fn is_leader(&self) -> bool {
        self.me().role.trains() && (self.gang.is_none() || self.cluster.me == self.cluster.hub)
    }

    /// For preparing steps, which run before the nodes have met: the user's `env` and the platform's.
    pub fn step_env(&self) -> Vars {
        let mut vars = self.program.vars.clone();
        vars.extend(self.user_env());
        vars
    }

    pub fn user_env(&self) -> Vars {
        self.with_node_values(|values| self.node_user_vars(values)).unwrap_or_default()
    }

    pub fn plan(&self, roster: &Roster, attempt: &Attempt) -> Result<Plan> {
        let roster = self.with_stand_ins(roster);
        let layout = self.layout(&roster);
        let mut node_env = self.node_env(&layout, attempt)?;
        let member = &layout.me.member;
        // The leader's command starts ranks here by `ssh`, and may not pass its variables on.
        if self.launcher == Launcher::Leader && member.role.trains() && member.node_rank > 0 {
            let leaders = self.process(&layout, attempt, &node_env, Scope::Job);
            node_env.extend(leaders.map(|process| process.env).unwrap_or_default());
        }
        let first = layout.first;
        let world_size = self.mpi.num_procs.filter(|_| self.launcher == Launcher::Mpi);
        let world_size = world_size.unwrap_or(first.world_size);
        let scopes = match self.launcher {
            // The launcher pod of an MPI job: the leader does its work.
            _ if member.role == Role::Controller && self.launcher.needs_remote_shell() => vec![],
            _ if !member.role.trains() => vec![Scope::Service],
            Launcher::Process | Launcher::Mpi => {
                let here = layout.me.procs.min(world_size.saturating_sub(first.rank));
                let local_size = first.local_size - (layout.me.procs - here);
                let place = |offset| {
                    let (rank, local_rank) = (first.rank + offset, first.local_rank + offset);
                    Scope::Rank(Placement { rank, world_size, local_rank, local_size })
                };
                (0..here).map(place).collect()
            }
            Launcher::Node => vec![Scope::Node],
            Launcher::Leader if member.node_rank == 0 => vec![Scope::Job],
            Launcher::Leader => vec![],
        };
        let process = |scope| self.process(&layout, attempt, &node_env, scope);
        let mut processes = scopes.into_iter().map(process).collect::<Result<Vec<_>>>()?;
        processes.extend(self.program.sidecars.iter().map(|sidecar| Process {
            placement: None,
            name: sidecar.name.clone(),
            argv: sidecar.argv.clone(),
            env: sidecar.env.clone(),
            error_file: None,
            sidecar: true,
        }));
        let mut plan = Plan { node_env, processes, shape: None, files: Vec::new() };
        self.fit(&mut plan, &layout, attempt).map(|()| plan)
    }

    /// The process for a rank that mpirun placed on this node.
    pub fn rank_process(
        &self,
        roster: &Roster,
        attempt: &Attempt,
        placement: Placement,
    ) -> Result<Process> {
        let roster = self.with_stand_ins(roster);
        let layout = self.layout(&roster);
        self.process(&layout, attempt, &self.node_env(&layout, attempt)?, Scope::Rank(placement))
    }

    /// Calls `read` with the placeholders' values for the whole node, as far as it knows them alone.
    pub(super) fn with_node_values<T>(&self, read: impl FnOnce(&Values) -> T) -> Option<T> {
        let roster = self.provisional_roster();
        let layout = self.layout(&roster);
        Some(read(&self.values(&layout, Scope::Node, layout.own_task()?)))
    }

    fn layout<'a>(&self, roster: &'a Roster) -> Layout<'a> {
        let one_a_node = matches!(self.launcher, Launcher::Node | Launcher::Leader);
        Layout::new(roster, self.decided.base_port, one_a_node)
    }

    fn values<'a>(&'a self, layout: &'a Layout, scope: Scope, task: &'a Task) -> Values<'a> {
        Values { layout, scope, task, host_vars: &self.decided.host_vars }
    }

    /// Names this node where nobody else does, and marks the hosts that only the join will tell.
    fn with_stand_ins<'a>(&self, roster: &'a Roster) -> Cow<'a, Roster> {
        if roster.peers.iter().all(|peer| peer.member.host.is_some()) {
            return Cow::Borrowed(roster);
        }
        let mut roster = roster.clone();
        let Member { role, node_rank, .. } = roster.peers[roster.me].member;
        let is_here = |member: &Member| (member.role, member.node_rank) == (role, node_rank);
        let own = match roster.peers.iter().all(|peer| is_here(&peer.member)) {
            true => "127.0.0.1".into(),
            false => self.facts.own_address().map_or(self.node_name.clone(), |ip| ip.to_string()),
        };
        for Peer { member, .. } in roster.peers.iter_mut().filter(|peer| peer.member.host.is_none())
        {
            let pending =
                self.gang.as_ref().map(|_| format!("<{}{}>", member.role, member.node_rank));
            member.host = if is_here(member) { Some(own.clone()) } else { pending };
        }
        Cow::Owned(roster)
    }

    fn node_env(&self, layout: &Layout, attempt: &Attempt) -> Result<Vars> {
        let Self { facts, decided, .. } = self;
        let mut vars = self.program.vars.clone();
        vars.extend(self.node_user_vars(&self.values(layout, Scope::Node, own_task(layout)?)));
        if !decided.tunes {
            return Ok(vars);
        }
        let mut tuned = Vars::new();
        let given = &|name: &str| self.given(&vars, name);
        if let Some(interface) = attempt.interface.as_ref().or(self.interface.as_ref()) {
            let origin = &format!("interface {interface}");
            machine::network(facts, interface, &mut Out { vars: &mut tuned, origin, given });
        }
        let out = &mut Out { vars: &mut tuned, origin: "a fair share of the CPUs", given };
        // Paddle runs model replicas instead of threads, and warns at more than one.
        if !decided.frameworks.iter().any(|framework| framework.value == Framework::Paddle) {
            let granted = decided.cpus.map(|cpus| cpus / self.procs.max(1));
            machine::threads(facts, granted, layout.neighbours(), out);
        }
        if self.cluster.members.len() > 1 {
            machine::proxy_exceptions(
                layout,
                &mut Out { vars: &mut tuned, origin: "the peers", given },
            );
        }
        tuned.retain(|name, tuned| {
            given(name).as_ref() != Some(&tuned.value) || !vars.contains_key(name)
        });
        vars.extend(tuned);
        Ok(vars)
    }

    pub(super) fn given(&self, node_env: &Vars, name: &str) -> Option<String> {
        let set = node_env.get(name).map(|set| set.value.as_str());
        set.or_else(|| self.facts.var(name)).map(String::from)
    }

    fn process(
        &self,
        layout: &Layout,
        attempt: &Attempt,
        node_env: &Vars,
        scope: Scope,
    ) -> Result<Process> {
        let Self { decided, .. } = self;
        let member = &layout.me.member;
        let placement = if let Scope::Rank(placement) = scope { Some(placement) } else { None };
        // mpirun may oversubscribe, and then a rank has no task of its own.
        let task = placement.and_then(|at| layout.trainers().nth(at.rank as usize));
        let task = task.map_or_else(|| own_task(layout), Ok)?;
        let name = match scope {
            Scope::Rank(placement) => placement.rank.to_string(),
            Scope::Node => format!("node{}", member.node_rank),
            Scope::Job => "leader".into(),
            Scope::Service => format!("{}{}", member.role, member.index),
        };
        let uses_torch =
            decided.frameworks.iter().any(|framework| framework.value == Framework::Torch);
        let error_dir = attempt.error_dir.as_ref().filter(|_| uses_torch && placement.is_some());
        let error_file =
            error_dir.map(|dir| dir.join(format!("error-{}-{name}.json", attempt.number)));

        let context = Context {
            layout,
            scope,
            task,
            given: &|name| self.given(node_env, name),
            gpus: decided.gpus,
            has_only_cpus: decided.has_only_cpus,
            launcher_procs: decided.launcher_procs,
            is_drop_in: decided.is_drop_in,
            job_id: self.cluster.job_id.as_deref(),
            attempt: attempt.number,
            max_restarts: self.limits.max_restarts,
            error_file: error_file.as_deref(),
            leader_is_set: decided.leader_is_set,
            port_is_set: decided.port_is_set,
            cluster_is_set: decided.cluster_is_set,
        };
        let mut problems = Problems::default();
        let mut env = Vars::new();
        for framework in &decided.frameworks {
            let mut vars = Vars::new();
            match framework.value.set_vars(&context, &mut vars) {
                Ok(()) => env.extend(vars),
                Err(why) if decided.frameworks_are_set || self.gang.is_some() => {
                    problems.push(why.context(&framework.origin))
                }
                // Nobody asked for this framework, and a job with no gang may never know enough for it.
                Err(_) => {}
            }
        }
        env.retain(|name, set| node_env.get(name).is_none_or(|node| node.value != set.value));

        let values = self.values(layout, scope, task);
        let argv = self.expand_process(&values, attempt, node_env, &mut env, &mut problems);
        problems.finish().map(|()| Process {
            placement,
            name,
            argv,
            env,
            error_file,
            sidecar: false,
        })
    }
}

fn own_task<'a>(layout: &'a Layout) -> Result<&'a Task<'a>> {
    layout.own_task().ok_or_else(|| Error::infrastructure("the roster gives this node no process"))
}
