//! The values that Python's `json.loads` can return.

use indexmap::IndexMap;

pub type Object = IndexMap<String, Value>;

#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Null,
    Bool(bool),
    /// Decimal digits, as Python's integers have no limit.
    Integer(String),
    Float(f64),
    Text(String),
    /// The code points of a string that holds half of a surrogate pair, which Python allows.
    BrokenText(Vec<u32>),
    List(Vec<Value>),
    Object(Object),
}

impl Value {
    pub fn is_truthy(&self) -> bool {
        match self {
            Self::Null => false,
            Self::Bool(value) => *value,
            Self::Integer(digits) => digits != "0",
            Self::Float(number) => *number != 0.0,
            Self::Text(text) => !text.is_empty(),
            Self::BrokenText(_) => true,
            Self::List(items) => !items.is_empty(),
            Self::Object(fields) => !fields.is_empty(),
        }
    }

    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// What messages call a value of this type.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Integer(_) | Self::Float(_) => "a number",
            Self::Text(_) => "a string",
            Self::BrokenText(_) => "a string with half of a surrogate pair",
            Self::List(_) => "a list",
            Self::Object(_) => "an object",
        }
    }

    pub fn list<T: Into<Self>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

macro_rules! conversions {
    ($($from:ty => $convert:expr,)*) => {$(
        impl From<$from> for Value {
            fn from(value: $from) -> Self {
                $convert(value)
            }
        }
    )*};
}

conversions! {
    &str => |text| Self::Text(String::from(text)),
    &String => |text| Self::Text(String::from(text)),
    String => Self::Text,
    bool => Self::Bool,
    u32 => |number: u32| Self::Integer(number.to_string()),
    Object => Self::Object,
}

impl<T: Into<Self>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}
