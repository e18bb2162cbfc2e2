// The admin token, and the calls that carry it.

const ANSWER_MS = 8000;

// It fires "change" at each sign-in and sign-out, with the reason for a sign-out as its detail.
export const session = new EventTarget();
export const signedIn = () => Boolean(sessionStorage.token);

export function signIn(token) {
  if (!token || /[\0-\x1f\x7f]/.test(token)) return signOut("the admin token is wrong");
  sessionStorage.token = token;
  session.dispatchEvent(new CustomEvent("change", { detail: "" }));
}

export function signOut(why) {
  delete sessionStorage.token;
  session.dispatchEvent(new CustomEvent("change", { detail: why }));
}

// A fragment is never sent to a server, so a link may carry the token in one.
export function signInFromLink() {
  if (!location.hash.startsWith("#token=")) return;
  // In a token, these two stand for themselves.
  const pair = location.hash.slice(1).replace(/[+&]/g, encodeURIComponent);
  history.replaceState(null, "", location.pathname);
  signIn(new URLSearchParams(pair).get("token").trim());
}

// The gateway may or may not have acted on the call.
export class NoAnswer extends Error {}

export async function call(path, body) {
  const token = sessionStorage.token;
  // A header holds bytes, and the gateway expects those of UTF-8.
  const sent = String.fromCharCode(...new TextEncoder().encode(token));
  let response, answer;
  try {
    response = await fetch(`api/${path}`, {
      method: body ? "POST" : "GET",
      headers: { Authorization: `Bearer ${sent}` },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(ANSWER_MS),
    });
    answer = await response.json();
  } catch {
    throw new NoAnswer("the gateway does not answer");
  }
  if (token !== sessionStorage.token) throw new Error("the token has changed");
  if (response.status === 401) signOut(answer.error.message);
  if (!response.ok) throw new Error(answer.error?.message ?? `status ${response.status}`);
  return answer;
}
