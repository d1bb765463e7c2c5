//! What must hold in every schedule.

use std::collections::{BTreeMap, BTreeSet};

use super::world::{Attempt, AttemptId, Container, Ending, PEER_TIMEOUT_STEPS, World};
use crate::base::cluster::Role;
use crate::base::outcome::{Cause, Failure};
use crate::gang::protocol::ids::{ConnectionId, NodeId};
use crate::gang::protocol::message::{Down, Members};
use crate::gang::protocol::status::MemberStatus;

fn ranks(members: &Members) -> BTreeMap<NodeId, u32> {
    let trainers = members.iter().filter(|it| it.peer.member.role.trains());
    trainers.map(|it| (it.id, it.peer.member.node_rank)).collect()
}

impl World {
    fn others(&self) -> impl Iterator<Item = &Container> {
        self.nodes.iter().filter_map(|node| node.container.as_deref())
    }

    /// Whether its ranks run, and this leader has the link over which it started them.
    fn runs_under(container: &Container, leader: &Container) -> bool {
        let is_linked =
            |link| container.leader() == leader.local.container && leader.endpoint.has_link(link);
        container.has.running && container.has.launched_on.is_some_and(is_linked)
    }

    fn attempt(&mut self, id: AttemptId, members: &Members) -> &mut Attempt {
        let (listening, seated, finished, links) = Default::default();
        let new = || Attempt {
            began: self.step,
            members: members.clone(),
            listening,
            seated,
            finished,
            links,
        };
        let attempt = self.attempts.entry(id).or_insert_with(new);
        assert!(attempt.members == *members, "one attempt has two rosters");
        attempt
    }

    pub fn check_message(&mut self, leader: &Container, to: &[ConnectionId], message: &Down) {
        match message {
            Down::Start(counters, members) => {
                assert!(counters.restarts <= self.rules.max_restarts, "the budget is overspent");
                self.attempt((leader.local.container, counters.epoch), members);
            }
            // It is sent away, and so ends otherwise than the job.
            Down::Over(Err(_)) if self.rules.elastic.is_some() => {
                let is_out = |id: &&ConnectionId| !leader.endpoint.has_node(id.link.node);
                self.sent_away.extend(to.iter().filter(is_out).map(|id| id.link));
            }
            _ => {}
        }
    }

    pub fn check_launch(&mut self, own: &Container, id: AttemptId, members: &Members) {
        let ((leader, epoch), me) = (id, own.registration.id);
        self.attempt(id, members).links.insert(me, own.has.link.map(|(link, _)| link));
        assert!(!own.has.running, "attempts mix on one node");
        assert!(members.iter().any(|it| it.id == me), "a spare was started");
        assert!(own.has.launched.iter().all(|it| it.1 < epoch), "an epoch did not grow");
        assert_eq!(own.local.authorised.get(), leader, "the leader cannot log in");
        assert!(!own.endpoint.waits_for_nodes(), "ranks start while the awaited port is held");
        match self.rules.elastic {
            Some(_) => self.check_elastic_launch(own, id, members),
            None => self.check_fixed_launch(own, id, members),
        }

        let Attempt { began, listening, finished, .. } = &self.attempts[&id];
        if self.role(own.local.node) != Role::Ps && self.step < began + PEER_TIMEOUT_STEPS {
            for server in members.iter().filter(|it| it.peer.member.role == Role::Ps) {
                let is_up = listening.contains(&server.id) || finished.contains(&server.id);
                assert!(is_up, "a node started before the servers listened");
            }
        }
    }

    fn check_fixed_launch(&self, own: &Container, (leader, epoch): AttemptId, members: &Members) {
        let mut listed = Vec::from_iter(self.rules.listed.iter().filter(|(_, it)| it.joins));
        listed.sort_by_key(|(_, member)| member.role);
        assert!(members.iter().map(|it| &it.id).eq(listed.iter().map(|it| it.0)), "wrong members");
        assert!(epoch.0 <= self.rules.max_restarts, "an epoch began without a restart");
        let hub = self.nodes[self.hub()].container.as_deref().unwrap_or(own);
        for other in
            self.others().filter(|it| hub.local.container == leader && Self::runs_under(it, hub))
        {
            assert!(other.has.launched.last().unwrap().1 >= epoch, "attempts mix across nodes");
        }
    }

    fn check_elastic_launch(&mut self, own: &Container, id: AttemptId, members: &Members) {
        let (size, now, me) = (self.rules.elastic.unwrap(), ranks(members), own.registration.id);
        assert!((size.min..=size.max).contains(&now.len()), "an attempt has {} nodes", now.len());
        assert!(
            BTreeSet::from_iter(now.values().copied()).into_iter().eq(0..now.len() as u32),
            "a rank is held twice"
        );
        assert_eq!(now[&self.rules.hub], 0, "the leader has lost rank 0");

        for other in self.others().filter(|it| it.has.running && !it.has.is_killing) {
            let theirs = *other.has.launched.last().unwrap();
            let (earlier, later) = (theirs.min(id), theirs.max(id));
            let link =
                if theirs == earlier { other.has.launched_on } else { own.has.link.map(|it| it.0) };
            let was_taken_for_dead = link.is_some_and(|link| self.half_open.contains(&link));
            // The leader came back, and started before any node that knew of that attempt reached it.
            let first = self.attempts.keys().find(|first| first.0 == later.0).unwrap();
            let is_unheard_of = earlier.0 != later.0 && first.1 <= earlier.1;
            assert!(theirs == id || was_taken_for_dead || is_unheard_of, "attempts overlap");
        }

        let before = self.attempts.range(..id).next_back().filter(|(before, _)| before.0 == id.0);
        let Some((_, before)) = before else { return };
        let (then, link) = (ranks(&before.members), own.has.link.map(|(link, _)| link));
        if let Some(rank) = then.get(&me).filter(|_| before.links.get(&me) == Some(&link)) {
            assert!(
                *rank as usize >= now.len() || now[&me] == *rank,
                "a node lost its rank for nothing"
            );
        }
        let is_new = now.contains_key(&me) && !then.contains_key(&me);
        self.events.extend((is_new && now.len() == then.len()).then_some("spare"));
        self.events.extend((now.len() < then.len()).then_some("shrinking"));
    }

    pub fn check_proceed(&self, own: &Container) {
        let attempt = &self.attempts[own.has.launched.last().unwrap()];
        let all = ranks(&attempt.members).into_keys().all(|id| attempt.seated.contains(&id));
        assert!(all, "ranks started before every member had its data");
    }

    pub fn check_restart(&self, restarts: u32, failure: &Failure) {
        assert!((1..=self.rules.max_restarts).contains(&restarts), "restart {restarts}");
        let has_servers = (0..self.nodes.len()).any(|node| self.role(node) == Role::Ps);
        let is_change =
            self.rules.elastic.is_some() && failure.cause == Cause::Lost && !has_servers;
        assert!(!is_change, "a change of members spent the budget");
    }

    pub fn check_wind_up(&self, leader: &Container) {
        assert!(!self.others().any(|it| Self::runs_under(it, leader)), "an upload began early");
    }

    pub fn check_statuses(&self, all: &[MemberStatus]) {
        let joining = self.rules.listed.values().filter(|member| member.joins).count();
        assert!(all.len() == joining || self.rules.elastic.is_some_and(|size| size.is_open));
        for MemberStatus { host, absent, state, .. } in all {
            if let Some(owner) = state.as_ref().and_then(|state| state.seconds_in_phase) {
                assert_eq!((host, absent), (&format!("n{owner}"), &None), "a status went astray");
            }
        }
    }

    pub fn check_endings(&self) {
        let is_complete = |leader: u32, attempt: &Attempt| {
            attempt.members.iter().all(|member| {
                let node = self.ids[&member.id];
                let uploads = self.nodes[node].registration.uploads;
                (attempt.finished.contains(&member.id) || !self.is_awaited(node))
                    && (self.uploaded.contains(&(leader, member.id)) || !uploads)
            })
        };
        let last_of_each: BTreeMap<_, _> =
            self.attempts.iter().map(|(id, it)| (id.0, it)).collect();
        let is_calm = self.faults.hazard == 0.0;
        let mut agreed = BTreeMap::new();
        for Ending { outcome, leader, link, launches } in &self.endings {
            let has_succeeded = last_of_each.get(leader).is_some_and(|it| is_complete(*leader, it));
            assert!(outcome.is_err() || has_succeeded, "false success");
            // The outcome may have come just after the node's deadline.
            let has_given_up = outcome.as_ref().is_err_and(|it| it.summary.contains("the leader"));
            let was_told = |link| self.told.contains(&link) && !self.sent_away.contains(&link);
            if link.is_none_or(was_told) && !has_given_up {
                assert_eq!(*agreed.entry(leader).or_insert(outcome), outcome, "outcomes differ");
            }
            // A spare may come when the job is over.
            let came_too_late = self.rules.elastic.is_some() && link.is_none() && *launches == 0;
            assert!(!is_calm || outcome.is_ok() || came_too_late, "a job without faults failed");
        }
        let may_grow = self.events.contains("growth");
        assert!(!is_calm || may_grow || self.attempts.len() == 1, "a blip ended an attempt");
    }

    /// What the schedule has shown, for the check that the schedules reach everything.
    pub fn kinds_seen(&self) -> BTreeSet<String> {
        let code =
            |ending: &Ending| ending.outcome.as_ref().map_or_else(Failure::exit_code, |()| 0);
        let mut kinds =
            BTreeSet::from_iter(self.endings.iter().map(|it| format!("code {}", code(it))));
        let mut events = self.events.clone();
        if self.endings.iter().any(|it| it.launches > 1) {
            events.insert("restart");
            events.extend((self.nodes.len() > 20).then_some("large restart"));
        }
        if BTreeSet::from_iter(self.attempts.keys().map(|id| id.0)).len() > 1 {
            events.insert(if self.rules.elastic.is_some() {
                "elastic leader's return"
            } else {
                "leader's return"
            });
        }
        if kinds.contains("code 0") {
            kinds.extend(events.iter().map(|event| format!("survived: {event}")));
        }
        kinds
    }
}
