// JSON as the commands read and print it: 64-bit integers keep their digits.
import { randomUUID } from 'node:crypto'

/** Starts a string that stands for a bigint on its way through `JSON`, which has none. */
const BIGINT = randomUUID()

export function parseJson(text: string): unknown {
  // An error then quotes the text as it was typed.
  JSON.parse(text)
  const isTooLong = (token: string) => /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token))
  const marked = text.replace(/"(?:[^"\\]|\\.)*"|[-\d][-+.\deE]*/g, (token) =>
    isTooLong(token) ? `"${BIGINT}${token}"` : token,
  )
  return JSON.parse(marked, (_, value) =>
    typeof value === 'string' && value.startsWith(BIGINT) ? BigInt(value.slice(BIGINT.length)) : value,
  )
}

/**
 * One line, with no control character in it. Typed arrays and Sets become arrays, and a Map becomes an array of its entries.
 * NaN and the infinities become strings, as null would hide them.
 */
export function formatJson(root: unknown): string {
  function replace(this: Record<string, unknown>, key: string, value: unknown): unknown {
    const original = this[key]
    if (original instanceof Map || original instanceof Set) return [...original]
    if (original instanceof ArrayBuffer) return [...new Uint8Array(original)]
    if (original instanceof DataView)
      return [...new Uint8Array(original.buffer, original.byteOffset, original.byteLength)]
    if (ArrayBuffer.isView(original)) return [...(original as Uint8Array)]
    if (typeof value === 'number' && !Number.isFinite(value)) return `${value}`
    return typeof value === 'bigint' ? `${BIGINT}${value}` : value
  }
  return JSON.stringify(root ?? null, replace)
    .replace(new RegExp(`"${BIGINT}(-?\\d+)"`, 'g'), '$1')
    .replace(/\p{Cc}/gu, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`)
}
