//! Values that are one of a few words.

use clap::ValueEnum;

use super::read::{Value, expected};
use crate::base::cluster::Role;
use crate::data::{Unpack, UnsafeEntries};
use crate::job::settings::schema::{self, Schema};
use crate::job::settings::spelling::canonical;

pub trait Choice: ValueEnum {
    /// The choices that `true` and `false` stand for, if any.
    const YES_AND_NO: Option<(Self, Self)> = None;
}

impl<T: Choice> Value for T {
    fn parse(text: &str) -> Result<Self, String> {
        match (Self::YES_AND_NO, bool::parse(text)) {
            (Some((yes, no)), Ok(is_yes)) => Ok(if is_yes { yes } else { no }),
            _ => parse_choice(text),
        }
    }

    fn schema() -> Schema {
        let choices = schema::choice_or::<Self>(&[]);
        if Self::YES_AND_NO.is_some() { schema::or_boolean(choices) } else { choices }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Switch {
    Auto,
    On,
    Off,
}

pub fn parse_choice<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(&canonical(text), true).map_err(|_| {
        let names: Vec<_> = T::value_variants().iter().map(choice_name).collect();
        expected(&format!("one of {}", names.join(", ")), text)
    })
}

pub fn choice_name(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

impl Choice for Switch {
    const YES_AND_NO: Option<(Self, Self)> = Some((Self::On, Self::Off));
}

impl Choice for Unpack {
    const YES_AND_NO: Option<(Self, Self)> = Some((Self::Always, Self::Never));
}

impl Choice for UnsafeEntries {}
impl Choice for Role {}
