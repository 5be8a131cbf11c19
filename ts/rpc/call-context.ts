import type { X509Certificate } from 'node:crypto'
import { inspect } from 'node:util'
import type { Address } from '../common/types'
import type { Headers } from './wire'

/**
 * What middleware hands to methods. Add your fields by declaration merging.
 *
 * @example
 * declare module 'weftnet' { interface CallState { user: string } }
 */
// biome-ignore lint/suspicious/noEmptyInterface: users add to it
export interface CallState {}

/** What a method and its middleware are told of a call. */
export interface CallContext {
  /** The method's name. */
  method: string
  /** Each call has its own, which starts empty. */
  state: CallState
  /** Until the caller's deadline, counted from when the call reached this host's library. Infinity if there is none. */
  timeLeftMs(): number
  /** Aborts when the caller cancels, its deadline passes, or its connection is lost. */
  signal: AbortSignal
  headers: Readonly<Record<string, string>>
  remoteAddress: Address
  /** The client's `metadata` option. */
  peerMetadata: Buffer
  /** The certificate that the client proved, if the server's `tls` has a `ca`. */
  peerCertificate: X509Certificate | undefined
}

/** What is the same for all of a connection's calls. */
export type Client = Pick<CallContext, 'peerMetadata' | 'peerCertificate'>

type Call = Pick<CallContext, 'signal' | 'remoteAddress' | 'timeLeftMs'>

class Context {
  method: string
  state: CallState = {}
  /** These two are each context's own properties from the start, so that `{ ...context }` has them. */
  signal: AbortSignal | undefined
  timeLeftMs: (() => number) | undefined
  headers: Headers
  remoteAddress: Address
  peerMetadata: Buffer
  peerCertificate: X509Certificate | undefined
  readonly #call: Call

  constructor(call: Call, method: string, headers: Headers, { peerMetadata, peerCertificate }: Client) {
    this.#call = call
    this.method = method
    this.headers = headers
    this.remoteAddress = call.remoteAddress
    this.peerMetadata = peerMetadata
    this.peerCertificate = peerCertificate
  }

  /** `inspect` looks behind a proxy, where the signal may not have been made yet. */
  [inspect.custom](): object {
    return { ...this }
  }

  /** The context, with its signal or its `timeLeftMs` made if that is the property that is asked for. */
  static readiedFor(context: Context, property: string | symbol): Context {
    if (property === 'signal') context.signal ??= context.#call.signal
    else if (property === 'timeLeftMs') context.timeLeftMs ??= () => context.#call.timeLeftMs()
    return context
  }
}

const MAKES_SIGNAL: ProxyHandler<Context> = {
  get: (context, property) => Context.readiedFor(context, property)[property as keyof Context],
  getOwnPropertyDescriptor: (context, property) =>
    Reflect.getOwnPropertyDescriptor(Context.readiedFor(context, property), property),
}

/**
 * Making a signal costs more than all the rest of a call, so it is made when it is asked for. A proxy does that for an eighth of
 * the cost of defining a getter on each context.
 */
export function contextOf(call: Call, method: string, headers: Headers, client: Client): CallContext {
  return new Proxy(new Context(call, method, headers, client), MAKES_SIGNAL) as CallContext
}
