/// <reference lib="esnext.disposable" preserve="true" />
/// <reference types="node" preserve="true" />
export { Connection, type ConnectionEvents } from './api/connection'
export { Listener, type ListenerEvents } from './api/listener'
export { allocate, ConnectionManager, connect, fabricInfo, listen } from './api/manager'
export { Mesh, type MeshEvents } from './api/mesh'
export { type ErrorCode, WeftError } from './common/errors'
export type * from './common/types'
export type { Region } from './memory/region'
export { type Access, describeToken, type Exposure } from './memory/remote'
export type { SendBuffer } from './send/send-buffer'
