//! Picks elements out of a service's answer.
//!
//! It reads only as far as it must, since an answer may be cut short or wrapped in other text.

use quick_xml::Reader;
use quick_xml::events::Event;

/// The text of the first such element.
pub fn text_of(xml: &str, name: &str) -> Option<String> {
    let (start, _) = events(xml).find(|(_, event)| opened(event) == Some(name.as_bytes()))?;
    let text: String = quick_xml::de::from_str(xml.get(start..)?).ok()?;
    Some(text.trim().into())
}

pub fn opens(xml: &str, name: &str) -> bool {
    events(xml).any(|(_, event)| opened(&event) == Some(name.as_bytes()))
}

pub fn closes(xml: &str, name: &str) -> bool {
    events(xml).any(|(_, event)| match event {
        Event::End(tag) => tag.local_name().as_ref() == name.as_bytes(),
        _ => false,
    })
}

/// The name of the outermost element.
pub fn root(xml: &str) -> Option<String> {
    events(xml).find_map(|(_, event)| Some(String::from_utf8_lossy(opened(&event)?).into()))
}

fn opened<'a>(event: &'a Event) -> Option<&'a [u8]> {
    if let Event::Start(tag) = event { Some(tag.local_name().into_inner()) } else { None }
}

/// Each with where it starts, up to the first that is broken.
fn events(xml: &str) -> impl Iterator<Item = (usize, Event<'_>)> {
    let mut reader = Reader::from_str(xml);
    let config = reader.config_mut();
    (config.expand_empty_elements, config.allow_dangling_amp) = (true, true);
    config.check_end_names = false;
    std::iter::from_fn(move || {
        // Counted from the end, as the reader's own position leaves out a byte order mark.
        let start = xml.len() - reader.get_ref().len();
        reader.read_event().ok().filter(|event| *event != Event::Eof).map(|event| (start, event))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_element_is_found_however_it_is_written() {
        for xml in [
            "<R><Id>a&amp;b</Id></R>",
            "\u{feff}<?xml version=\"1.0\"?>\r\n<R>\r\n <Id xmlns=\"n\">\r\n a&#38;b </Id ></R>",
            "  <s3:R><!-- <Id>no</Id> --><Ids/><s3:Id><![CDATA[a&b]]></s3:Id>",
            "a proxy & its words <br><R><Id>a&amp;b</Id><Cut",
        ] {
            assert_eq!(text_of(xml, "Id").as_deref(), Some("a&b"), "{xml}");
        }
        assert_eq!(text_of("<R><Id>a", "Id"), None);
    }

    #[test]
    fn an_answer_that_is_cut_short_is_open_and_not_closed() {
        assert!(opens("<R a='1'><Id/>", "R") && !closes("<R a='1'><Id/>", "R"));
        assert!(closes(" <R xmlns='n' />", "R") && !opens("<!-- <R> -->", "R"));
    }
}
