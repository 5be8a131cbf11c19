import type { X509Certificate } from 'node:crypto'
import { inspect } from 'node:util'
import type { Address } from '../common/types'
import type { Headers } from './wire'

/** What a method is told of its call. */
export interface CallContext {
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

type Call = Pick<CallContext, 'signal' | 'remoteAddress'>

class Context {
  /** It is each context's own property from the start, so that `{ ...context }` has it. */
  signal: AbortSignal | undefined
  headers: Headers
  remoteAddress: Address
  peerMetadata: Buffer
  peerCertificate: X509Certificate | undefined
  readonly #call: Call

  constructor(call: Call, headers: Headers, { peerMetadata, peerCertificate }: Client) {
    this.#call = call
    this.headers = headers
    this.remoteAddress = call.remoteAddress
    this.peerMetadata = peerMetadata
    this.peerCertificate = peerCertificate
  }

  /** `inspect` looks behind a proxy, where the signal may not have been made yet. */
  [inspect.custom](): object {
    return { ...this }
  }

  /** The context, with its signal made if that is the property that is asked for. */
  static readiedFor(context: Context, property: string | symbol): Context {
    if (property === 'signal') context.signal ??= context.#call.signal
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
export function contextOf(call: Call, headers: Headers, client: Client): CallContext {
  return new Proxy(new Context(call, headers, client), MAKES_SIGNAL) as CallContext
}
