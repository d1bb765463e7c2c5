//! The job file's `roles` section.

use std::collections::BTreeMap;

use super::command::Arguments;
use super::problems::Problems;
use super::schema::{self, Schema};
use super::text::{Text, TextEnv};
use super::value::{Ending, Fields, Form, Nproc, Value};
use super::yaml::Node;
use crate::base::cluster::Role;
use crate::base::error::excerpt;

/// What differs for the nodes of one role.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RoleSettings {
    /// Replaces the job's command.
    pub command: Option<Vec<Text>>,
    pub args: Vec<Text>,
    /// Only for the role's first node.
    pub first_args: Vec<Text>,
    pub env: TextEnv,
    pub nproc_per_node: Option<Nproc>,
    pub ending: Option<Ending>,
}

pub type Roles = BTreeMap<Role, RoleSettings>;

impl Value for RoleSettings {
    const FORM: Form = Form::Mapping;

    fn from_fields(fields: &mut Fields) -> Option<Self> {
        Some(Self {
            command: fields.get("command").map(|Arguments(words)| words),
            args: fields.or_default::<Arguments>("args").0,
            first_args: fields.or_default::<Arguments>("first-args").0,
            env: fields.or_default("env"),
            nproc_per_node: fields.get("nproc-per-node"),
            ending: fields.get("ending"),
        })
    }
}

impl Value for Roles {
    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        let mut roles = Self::new();
        for (name, node) in problems.check(node.entries())? {
            let role = problems.check(Role::parse(name).map_err(|why| node.invalid(key, why)));
            if role.is_some_and(|role| roles.contains_key(&role)) {
                problems.push(node.invalid(key, format!("{} is given twice", excerpt(name))));
            }
            roles.extend(role.zip(RoleSettings::read(node, name, problems)));
        }
        Some(roles)
    }

    fn schema() -> Schema {
        schema::mapping(Role::schema(), RoleSettings::schema())
    }
}
