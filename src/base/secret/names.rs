//! Which names of variables, flags and keys suggest a secret value.

const ANYWHERE: &str = "password passwd passphrase secret credential credentials signature bearer";
const LAST_WORDS: &str = "auth cookie jwt pw dsn";
/// These count even when they are joined to the word before, as in `PGPASSWORD`.
const ENDINGS: &str = "password passwd passphrase pwd secret apikey accesskey secretkey privatekey \
    accesstoken apitoken authtoken ugi authorization";
const KEY_KINDS: &str = "api access private account auth storage wandb";
/// These say which of several secrets is meant, as in `DB_PASS_PROD`.
const QUALIFIERS: &str = "prod production staging dev test ro rw read write old new b64 base64";
/// After the words of these three lists, a `token`, `pass` or `pat` is no secret.
const OTHER_TOKENS: &str = "bos eos pad unk mask sep cls per stop";
const OTHER_PASSES: &str = "ask by com encom sur over under tres low high band forward backward \
    fwd bwd single multi one two first second last per num n max start init render";
const PATTERNS: &str = "file name glob regex";
/// A name that ends in one of these describes a token and holds none, as in `TOKEN_LIMIT`.
const ABOUT: &str = "id ids count limit budget length len size type types name names index ttl rate \
    ratio dim mode through thru at k file path dir uri url";

/// It goes by whole words, because training programs are full of `tokenizer`, `max_tokens`,
/// `num_passes` and `label_key`.
pub fn is_secret_name(name: &str) -> bool {
    let among = |list: &str, word: &str| list.split(' ').any(|known| known == word);
    let spaced = spaced(name);
    let mut words: Vec<_> = spaced.split_whitespace().collect();
    let is_secret = |words: &[&str]| {
        let kind = words.iter().rev().nth(1).copied().unwrap_or_default();
        match words {
            [] | [.., "file" | "path" | "dir" | "uri" | "url"] => false,
            [.., "token"] => !among(OTHER_TOKENS, kind),
            [.., "pass"] => !among(OTHER_PASSES, kind),
            [.., "pat"] => !among(PATTERNS, kind),
            [.., "connection", "string"] | [.., "access", "key", "id"] => true,
            [.., "key"] if among(KEY_KINDS, kind) => true,
            [_, .., "key"] if name.contains("_KEY") && !name.starts_with("SM_HP_") => true,
            [.., last] => {
                among(LAST_WORDS, last)
                    || ENDINGS.split(' ').any(|ending| last.ends_with(ending))
                    || last.strip_suffix("pass").is_some_and(|kind| !among(OTHER_PASSES, kind))
                    || words.iter().any(|word| among(ANYWHERE, word))
            }
        }
    };
    while words.pop_if(|last| among(QUALIFIERS, last) || last.parse::<u32>().is_ok()).is_some() {}
    if let Some(last) = words.last_mut() {
        *last = last.trim_end_matches(|c: char| c.is_ascii_digit());
    }
    // Variables are also named the other way round, as in `PAT_GITHUB` and `GITHUB_TOKEN_CI`.
    let is_variable = !name.contains(char::is_lowercase);
    let has_it_inside = is_variable
        && words.last().is_some_and(|last| !among(ABOUT, last))
        && (1..words.len())
            .any(|end| among("token pat pass", words[end - 1]) && is_secret(&words[..end]));
    !matches!(name, "PWD" | "OLDPWD") && (is_secret(&words) || has_it_inside)
}

/// The lower-case words of a name in snake, kebab or camel case.
fn spaced(name: &str) -> String {
    let mut spaced = String::new();
    let mut after_lower = false;
    for c in name.chars() {
        if after_lower && c.is_uppercase() {
            spaced.push(' ');
        }
        after_lower = c.is_lowercase();
        spaced.push(if c.is_alphanumeric() { c.to_ascii_lowercase() } else { ' ' });
    }
    spaced
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_judged_by_whole_words() {
        let secrets = "HF_TOKEN --api-key PGPASSWORD AWS_SECRET_ACCESS_KEY authToken DATA_FS_UGI \
            SM_HP_DB-PASSWORD DB_PASS --pass SSHPASS dbPass GITHUB_PAT MYSQL_PWD --pwd DB_PW \
            GPG_PASSPHRASE HF_TOKEN_2 DB_PASS_PROD TOKEN2 NGROK_AUTHTOKEN REDISCLI_AUTH \
            AWS_BEARER_TOKEN_BEDROCK AWS_SSE_CUSTOMER_KEY_BASE64 GITHUB_TOKEN_CI TOKEN_HF PAT_GITHUB \
            PASS_DB DB_DSN";
        for name in secrets.split(' ') {
            assert!(is_secret_name(name), "{name}");
        }
        let others = "tokenizer max_tokens --eos_token label_key token-file PWD OLDPWD PATH BYPASS \
            NUM_PASSES PROXY_BYPASS --two-pass GIT_ASKPASS CUDA_COMPAT patience PASS_ID --test \
            SSH_AUTH_SOCK author MAX_TOKEN_LENGTH HF_TOKEN_PATH EOS_TOKEN_TEXT";
        for name in others.split(' ') {
            assert!(!is_secret_name(name), "{name}");
        }
    }
}
