// What a method has thrown, on its way to the caller. Only an error's name, message, code and details travel, as the rest may be secret.
import { types } from 'node:util'
import type { Body } from '../channels/body'
import { expect } from '../channels/wire'
import { isPlainObject } from '../common/checks'
import { type RemoteError, rangeError } from '../common/errors'
import { printable } from '../common/printable'
import { encodeInto, encodeValue } from '../values/encode'
import { decodeValue } from './wire'

const LONGEST_TEXT = 16 << 10
const MOST_DETAIL_BYTES = 1 << 20

type Fields = Record<string, unknown>

/** By a caller's error, why its details did not come. A gateway passes that on too. */
const whyUnsent = new WeakMap<object, string>()

const textOf = (value: unknown): string => String(value).slice(0, LONGEST_TEXT).toWellFormed()
const isError = (thrown: unknown): thrown is Error & Fields => types.isNativeError(thrown) || thrown instanceof Error
const isErrorLike = (thrown: unknown): thrown is Fields =>
  typeof thrown === 'object' && thrown !== null && 'message' in thrown

/** Anything can be thrown, even what throws again when it is looked at. */
export function encodeThrown(thrown: unknown): Body {
  try {
    const isPassedOn = isError(thrown) && thrown.name === 'WeftError' && thrown.code === 'ERR_REMOTE'
    return encodeValue(fieldsOf(isPassedOn && isError(thrown.cause) ? thrown.cause : thrown), 'error')
  } catch {
    return encodeValue({ name: 'Error', message: 'the method threw something that has no text' }, 'error')
  }
}

function fieldsOf(thrown: unknown): Fields {
  const message = isErrorLike(thrown) ? thrown.message : isPlainObject(thrown) ? 'a value that is no Error' : thrown
  const { name = 'Error', code } = isErrorLike(thrown) ? thrown : {}
  return {
    name: textOf(name),
    message: textOf(message),
    code: typeof code === 'string' ? textOf(code) : typeof code === 'number' ? code : undefined,
    ...detailsOf(thrown),
  }
}

/** The details are a value of their own inside the error's, so that the error arrives even if they cannot be written or read. */
function detailsOf(thrown: unknown): Fields {
  try {
    const details = isError(thrown) || (isErrorLike(thrown) && !isPlainObject(thrown)) ? thrown.details : thrown
    if (details === undefined) return { unsent: whyUnsent.get(thrown as object) }
    return { details: encodeInto(allocateDetails, details, 'details') }
  } catch (error) {
    return { unsent: textOf((error as Error).message) }
  }
}

function allocateDetails(length: number): Buffer {
  if (length <= MOST_DETAIL_BYTES) return Buffer.allocUnsafeSlow(length)
  throw rangeError(`they have ${length} bytes, and may have ${MOST_DETAIL_BYTES}`)
}

/** The error's `stack` is one printable line that says all that is known. */
export function decodeThrown(body: Buffer): RemoteError {
  const thrown = decodeValue(body, 'error')
  expect(isPlainObject(thrown), 'an error is malformed')
  const { name, message, code, details } = thrown
  expect(typeof name === 'string' && typeof message === 'string', 'an error is malformed')
  const error: RemoteError = new Error(message)
  let { unsent } = thrown
  Object.defineProperty(error, 'name', { value: name, writable: true, configurable: true })
  if (typeof code === 'string' || typeof code === 'number') error.code = code
  try {
    if (details instanceof Buffer) error.details = decodeValue(details, 'details')
  } catch (why) {
    unsent = (why as Error).message
  }
  if (typeof unsent === 'string') whyUnsent.set(error, unsent)
  // Node prints the stack, and this end's would only mislead.
  error.stack = printable(
    `${name}: ${message}${typeof unsent === 'string' ? ` (its details are left out: ${unsent})` : ''}`,
  )
  return error
}
