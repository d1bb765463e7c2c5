//! All of the protocol that runs on one node: its follower, on the leader also the hub, and the
//! links between the two.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::action::{Action, Event, LocalNode, Order};
use super::downlinks::Downlinks;
use super::follower::{self, Follower};
use super::hub::{self, Hub};
use super::ids::{ConnectionId, LinkId, NodeId, Past};
use super::membership::Join;
use super::message::{Down, Registration};
use super::rules::{Loss, Rules, tenths};
use super::uplink::Uplink;

pub struct Endpoint {
    rules: Rc<Rules>,
    follower: Follower,
    /// The leader's follower reaches the hub without one.
    uplink: Option<Uplink>,
    hub: Option<Hub>,
    downlinks: Downlinks,
    pub actions: VecDeque<Action>,
}

impl Endpoint {
    pub fn new(now: Instant, rules: Rc<Rules>, me: Registration, local: Rc<dyn LocalNode>) -> Self {
        let mut endpoint = Self {
            hub: (me.id == rules.hub).then(|| Hub::new(now, rules.clone(), local.clone())),
            follower: Follower::new(now, rules.clone(), &me, local.clone()),
            rules,
            uplink: None,
            downlinks: Downlinks::default(),
            actions: VecDeque::new(),
        };
        let (link, past) = (endpoint.local_link(), Past::default());
        match &mut endpoint.hub {
            Some(hub) => {
                hub.admit(now, link, Join { registration: me, past, reached_at: None });
                endpoint.follower.admitted(local.login_key());
            }
            None => endpoint.actions.push_back(Action::Dial(past)),
        }
        endpoint.route(now);
        endpoint
    }

    /// Why a node that has shown that it is of this job cannot join it now.
    pub fn obstacle_to(&self, node: NodeId) -> Option<&'static str> {
        self.hub.as_ref().map_or(Some("it is not the leader"), |hub| hub.nodes.obstacle_to(node))
    }

    /// Whether a link should move to this connection, which has just been made.
    pub fn wants(&self, connection: ConnectionId) -> bool {
        self.downlinks.wants(connection)
            || self.uplink.as_ref().is_some_and(|uplink| uplink.wants(connection))
    }

    /// Whether that node may still dial again.
    pub fn has_link(&self, link: LinkId) -> bool {
        self.downlinks.has(link)
    }

    /// Whether the hub counts that node among those that have joined.
    pub fn has_node(&self, node: NodeId) -> bool {
        self.hub.as_ref().is_some_and(|hub| hub.nodes.get(node).is_some())
    }

    pub fn waits_for_nodes(&self) -> bool {
        self.hub.as_ref().is_some_and(Hub::waits_for_nodes)
    }

    /// After `Order::Exit`: whether other nodes may still need to hear the outcome from this one.
    pub fn is_needed(&self) -> bool {
        self.hub.as_ref().is_some_and(|hub| !hub.is_done(self.downlinks.is_empty()))
    }

    pub fn handle(&mut self, now: Instant, event: Event) {
        match self.hub {
            Some(_) => self.handle_as_leader(now, event),
            None => self.handle_as_other(now, event),
        }
        self.route(now);
    }

    /// For a node that exits before its time, so that nobody waits for it to dial again.
    pub fn hang_up(&mut self) {
        self.uplink.take().into_iter().for_each(|uplink| uplink.close(&mut self.actions));
        for link in self.hub.iter().flat_map(|hub| hub.nodes.iter()).map(|node| node.link) {
            self.downlinks.close(link, &mut self.actions);
        }
    }

    fn handle_as_leader(&mut self, now: Instant, event: Event) {
        let Self { hub: Some(hub), downlinks, actions, .. } = self else { return };
        match event {
            Event::Tick => {
                self.follower.handle(now, Event::Tick);
                for (link, loss, since) in downlinks.tick(now, &self.rules, actions) {
                    downlinks.close(link, actions);
                    hub.lose(now, link, loss, since);
                }
                hub.tick(now);
            }
            Event::StatusWanted => actions.push_back(Action::Statuses(Some(hub.statuses(now)))),
            Event::ShellWanted(node, ticket) => hub.send_to(node, Down::OpenShell(ticket)),
            Event::Joined(link, join) => {
                downlinks.open(now, link);
                hub.admit(now, link, *join);
            }
            Event::Absent(node, why) => hub.nodes.explain_absence(node, why),
            Event::Reconnected(connection) => {
                let outage = downlinks.resume(now, connection, actions);
                if let Some(outage) =
                    outage.filter(|_| hub.nodes.on_link(connection.link).is_some())
                {
                    let (node, time) = (hub.nodes.label(connection.link.node), tenths(outage));
                    let news = format!("the link to node {node} is back after {time}");
                    actions.push_back(Action::Order(Order::Say(news)));
                }
            }
            Event::FromFollower(connection, received) => {
                match downlinks.receive(now, connection, received) {
                    Ok(None) => {}
                    Ok(Some(message)) => hub.receive(now, connection.link, message),
                    Err(loss) => {
                        downlinks.close(connection.link, actions);
                        hub.lose(now, connection.link, loss, now);
                    }
                }
            }
            event => self.follower.handle(now, event),
        }
    }

    fn handle_as_other(&mut self, now: Instant, event: Event) {
        if let (Event::Tick, Some(uplink)) = (&event, &mut self.uplink) {
            uplink.tick(now, &mut self.actions);
        }
        // Before anything else, as an order that comes after the lease's end must not start ranks.
        let loss = |it: &Uplink| it.loss(now, &self.rules, self.follower.is_leased());
        if let Some((loss, since)) = self.uplink.as_ref().and_then(loss) {
            self.follower.lose_hub(now, since, loss);
            self.route(now);
        }
        match (event, &mut self.uplink) {
            (Event::Admitted(link, login_key), None) if self.follower.is_dialling() => {
                self.uplink = Some(Uplink::new(now, link.first_connection()));
                self.follower.admitted(login_key);
            }
            (Event::Admitted(link, _), _) => {
                Uplink::new(now, link.first_connection()).close(&mut self.actions);
            }
            (Event::Reconnected(connection), Some(uplink)) if uplink.wants(connection) => {
                uplink.redialled(now, connection, &mut self.actions);
            }
            (Event::HubReplaced(connection), Some(uplink)) if uplink.wants(connection) => {
                self.follower.lose_hub(now, uplink.heard(), Loss::Closed);
            }
            (Event::Reconnected(connection), _) => {
                self.actions.push_back(Action::Close(connection));
            }
            (Event::FromHub(connection, received), Some(uplink)) => {
                match uplink.receive(now, connection, received, &mut self.actions) {
                    Ok(None) => {}
                    Ok(Some(message)) => self.follower.obey(now, message),
                    Err(loss) => self.follower.lose_hub(now, now, loss),
                }
            }
            (event, _) => self.follower.handle(now, event),
        }
    }

    fn local_link(&self) -> LinkId {
        LinkId { node: self.rules.hub, serial: 0 }
    }

    /// Delivers in order what the leader's two halves say to each other, and sends the rest.
    fn route(&mut self, now: Instant) {
        let local = self.local_link();
        let Self { follower, uplink, hub, downlinks, actions, .. } = self;
        loop {
            while let Some(effect) = follower.effects.pop_front() {
                match (effect, &mut *hub) {
                    (follower::Effect::Act(action), _) => actions.push_back(action),
                    (follower::Effect::Send(message), Some(hub)) => {
                        hub.receive(now, local, message)
                    }
                    (follower::Effect::Send(message), None) => {
                        if let Some(uplink) = uplink {
                            uplink.send(message, actions);
                        }
                    }
                    (follower::Effect::Close, Some(hub)) => hub.lose(now, local, Loss::Ended, now),
                    (follower::Effect::Close, None) => {
                        uplink.take().into_iter().for_each(|uplink| uplink.close(actions));
                    }
                }
            }
            match hub.as_mut().and_then(|hub| hub.effects.pop_front()) {
                Some(hub::Effect::Send(links, message)) => {
                    if links.contains(&local) {
                        follower.obey(now, message.clone());
                    }
                    downlinks.send(&links, Arc::new(message), actions);
                }
                Some(hub::Effect::LookUp(hosts)) => actions.push_back(Action::LookUp(hosts)),
                None => return,
            }
        }
    }
}
